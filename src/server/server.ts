import { once } from "node:events";
import type { AddressInfo } from "node:net";
import express, { type ErrorRequestHandler } from "express";
import { KvchatError } from "../core/errors";
import type { LocalEngine } from "../engines/local/local-engine";
import { HttpError, MAX_BODY_BYTES } from "../protocols/api-error";
import type { Store } from "../stores/store";
import { isLoopback, refuseForeignPages, requireKey } from "./access";
import { chatCompletions } from "./chat-completions";
import { secondsNow, sendEvent } from "./exchange";
import { Metrics } from "./metrics";
import { responses } from "./responses";

export interface ServerOptions {
  host: string;
  port: number;
  apiKeys: readonly string[];
  modelName: string;
  /** For the Responses API. */
  store: Store;
}

export interface RunningServer {
  url: string;
  /** Takes no more requests, and resolves when those under way have finished or been cut off. */
  drain(): Promise<void>;
}

const DRAIN_TIMEOUT_MS = 30_000;

export function requireSafeAddress({ host, apiKeys }: Pick<ServerOptions, "host" | "apiKeys">): void {
  if (isLoopback(host) || apiKeys.length > 0) return;
  throw new KvchatError(
    "INVALID_ARGUMENT",
    `Serving on ${host} needs API keys: set KVCHAT_API_KEYS to a comma-separated list`,
  );
}

/** An OpenAI-compatible HTTP server over one engine. */
export async function startServer(engine: LocalEngine, options: ServerOptions): Promise<RunningServer> {
  requireSafeAddress(options);
  const { host, port, apiKeys, modelName, store } = options;
  const backend = { engine, modelName, metrics: new Metrics() };
  const model = { id: modelName, object: "model", created: secondsNow(), owned_by: "kvchat" };
  const app = express().disable("x-powered-by").disable("etag");
  if (isLoopback(host)) app.use(refuseForeignPages);
  app.get("/health", (_request, response) => void response.json({ status: "ok" }));
  if (apiKeys.length > 0) app.use(requireKey(apiKeys));
  app
    .get(
      "/metrics",
      (_request, response) =>
        void response.type("text/plain; version=0.0.4").send(backend.metrics.render(engine.stats())),
    )
    .get("/v1/models", (_request, response) => void response.json({ object: "list", data: [model] }))
    .get("/v1/models/*name", (_request, response) => void response.json(model))
    .use(express.json({ limit: MAX_BODY_BYTES, type: () => true }))
    .post("/v1/chat/completions", chatCompletions(backend))
    .use("/v1/responses", responses(backend, store))
    .use(({ method }) => {
      throw new HttpError(404, "unknown_url", `There is nothing to ${method} at this path`);
    })
    .use(sendError);

  const server = app.listen(port, host);
  await once(server, "listening").catch((cause) => {
    throw new KvchatError("INVALID_ARGUMENT", `Cannot listen on ${host} port ${port}: ${cause.message}`, { cause });
  });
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

const sendError: ErrorRequestHandler = (cause, _request, response, _next) => {
  const { status, body } = HttpError.from(cause);
  if (response.headersSent) {
    sendEvent(response, body, "error");
    response.end();
  } else {
    response
      .status(status)
      .set(status === 429 ? { "Retry-After": "1" } : {})
      .json(body);
  }
};
