import { once } from "node:events";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { KvchatError, rethrowAs } from "../core/errors";
import type { LocalEngine } from "../engines/local/local-engine";
import { isLoopback } from "./access";
import { appFor, type HandlerOptions, readHandlerOptions } from "./handler";

export interface ServerOptions extends HandlerOptions {
  host: string;
  port: number;
}

export interface RunningServer {
  url: string;
  /** Takes no more requests, and resolves when those under way have finished or been cut off. */
  drain(): Promise<void>;
}

const DRAIN_TIMEOUT_MS = 30_000;

/** Throws for options that are wrong or unsafe, before any model is loaded. */
export function checkServerOptions({ host, port: _port, ...options }: ServerOptions): void {
  if (readHandlerOptions(options).ownerOf || isLoopback(host)) return;
  const advice = "set KVCHAT_API_KEYS to a comma-separated list";
  throw new KvchatError("INVALID_ARGUMENT", `Serving on ${host} needs API keys: ${advice}`);
}

export async function startServer(engine: LocalEngine | undefined, options: ServerOptions): Promise<RunningServer> {
  checkServerOptions(options);
  const { host, port, ...own } = options;
  const server = createServer(appFor(engine, readHandlerOptions(own), isLoopback(host))).listen(port, host);
  await once(server, "listening").catch(rethrowAs("INVALID_ARGUMENT", `Cannot listen on ${host} port ${port}`));
  const bound = (server.address() as AddressInfo).port;
  return {
    url: `http://${host.includes(":") ? `[${host}]` : host}:${bound}`,
    async drain() {
      const closed = once(server.close(), "close");
      // A connection that is kept alive would otherwise stay open after its last reply.
      const sweep = setInterval(() => server.closeIdleConnections(), 50);
      const deadline = setTimeout(() => server.closeAllConnections(), DRAIN_TIMEOUT_MS);
      await closed;
      clearInterval(sweep);
      clearTimeout(deadline);
    },
  };
}
