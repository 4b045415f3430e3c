import { once } from "node:events";
import type { AddressInfo } from "node:net";
import express, { type ErrorRequestHandler, type Response } from "express";
import { KvchatError, rethrowAs } from "../core/errors";
import type { LocalEngine } from "../engines/local/local-engine";
import { ApiError, MAX_BODY_BYTES } from "../protocols/api-error";
import { chatCompletion } from "../protocols/chat-completions";
import { modelResponse } from "../protocols/responses";
import { secondsNow } from "../protocols/translation";
import type { Store } from "../stores/store";
import type { WindowPolicy } from "../turn/window/policy";
import { isLoopback, refuseForeignPages, requireKey } from "./access";
import { closingOf, eventsTo, respond } from "./exchange";
import { METRICS_TYPE, Metrics } from "./metrics";
import { StoredResponses } from "./stored-responses";

export interface ServerOptions {
  host: string;
  port: number;
  apiKeys: readonly string[];
  modelName: string;
  /** For histories that are too long. Default: they are refused. */
  window?: WindowPolicy;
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
  const advice = "set KVCHAT_API_KEYS to a comma-separated list";
  throw new KvchatError("INVALID_ARGUMENT", `Serving on ${host} needs API keys: ${advice}`);
}

/** An OpenAI-compatible HTTP server over one engine. */
export async function startServer(engine: LocalEngine, options: ServerOptions): Promise<RunningServer> {
  requireSafeAddress(options);
  const { host, port, apiKeys, modelName, window, store } = options;
  const metrics = new Metrics();
  const storedFor = (response: Response): StoredResponses =>
    new StoredResponses(engine, store, response.locals.owner, closingOf(response));
  const model = { id: modelName, object: "model", created: secondsNow(), owned_by: "kvchat" };
  const app = express().disable("x-powered-by").disable("etag");
  if (isLoopback(host)) app.use(refuseForeignPages);
  app.get("/health", (_request, response) => void response.json({ status: "ok" }));
  if (apiKeys.length > 0) app.use(requireKey(apiKeys));
  app
    .get("/metrics", (_request, response) => void response.type(METRICS_TYPE).send(metrics.render(engine.stats())))
    .get("/v1/models", (_request, response) => void response.json({ object: "list", data: [model] }))
    .get("/v1/models/*name", (_request, response) => void response.json(model))
    .use(express.json({ limit: MAX_BODY_BYTES, type: () => true }))
    .post("/v1/chat/completions", ({ body }, response) => {
      const translation = chatCompletion(body, modelName, eventsTo(response));
      return respond({ engine, metrics }, response, { ...translation, request: { ...translation.request, window } });
    })
    .post("/v1/responses", async ({ body }, response) => {
      const translation = await modelResponse(body, options, eventsTo(response), (id, previousId) =>
        storedFor(response).chainFor(id, previousId),
      );
      return respond({ engine, metrics }, response, translation);
    })
    .get("/v1/responses/:id", async ({ params: { id } }, response) => {
      response.json((await storedFor(response).get(id)).response);
    })
    .delete("/v1/responses/:id", async ({ params: { id } }, response) => {
      await storedFor(response).delete(id);
      response.json({ id, object: "response", deleted: true });
    })
    .use(({ method }) => {
      throw new ApiError(404, "unknown_url", `There is nothing to ${method} at this path`);
    })
    .use(sendError);

  const server = app.listen(port, host);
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

const sendError: ErrorRequestHandler = (cause, _request, response, _next) => {
  const { status, body } = ApiError.from(cause);
  if (status === 429) response.set("Retry-After", "1");
  if (!response.headersSent) return void response.status(status).json(body);
  eventsTo(response)(body, "error");
  response.end();
};
