import type { RequestListener } from "node:http";
import express, { type ErrorRequestHandler, type Express } from "express";
import { type Checked, invalid, is, neverNull, type Options, optional, readOptions } from "../core/checks";
import type { Embedder } from "../encoders/embedder";
import type { Reranker } from "../encoders/reranker";
import type { LocalEngine } from "../engines/local/local-engine";
import { ApiError } from "../protocols/api-error";
import { secondsNow } from "../protocols/translation";
import { memoryStore } from "../stores/memory";
import type { Store } from "../stores/store";
import { isPolicy } from "../turn/window/policy";
import { allowPages, type OwnerOf, ownerByKey, readOrigin, refuseForeigners, requireOwner } from "./access";
import { eventsTo } from "./exchange";
import { METRICS_TYPE, Metrics } from "./metrics";
import { logIgnoredOnce, logRequests, outcomeOf } from "./request-log";
import { modelRoutes } from "./routes";

const MAX_BODY_BYTES = { text: 4 * 2 ** 20, images: 48 * 2 ** 20 };

const handlerOptions = {
  embedder: optional(is.having<Embedder>("embed")),
  reranker: optional(is.having<Reranker>("rank")),
  /** Each is an owner. With neither these nor `owner`, only callers on loopback are answered. */
  apiKeys: optional(is.list(readKey), []),
  /** Your own authentication: gives a request's owner, or undefined for 401. */
  owner: neverNull(is.callback<OwnerOf>()),
  /** Origins whose pages may call it, besides those on loopback. `"*"` needs keys or `owner`. */
  cors: optional(is.list(readOrigin), []),
  /** For histories that are too long. Default: they are refused. */
  window: optional(isPolicy),
  /** For the Responses API. Default: the last hour's 256 MiB, in memory. */
  store: optional(is.having<Store>("append")),
  /** Default: the name of the model's file. */
  modelName: optional(is.string()),
  /** Receives a line for each request, and for each field that is ignored. */
  log: optional(is.callback<(line: string) => void>(), () => {}),
};
export interface HandlerOptions extends Options<typeof handlerOptions> {}

/**
 * OpenAI's and Anthropic's endpoints, as a request listener. `engine` may be undefined if there is an embedder or reranker.
 *
 * @example
 * createServer(createHandler(engine)).listen(8080, "127.0.0.1");
 */
export function createHandler(engine: LocalEngine | undefined, options: HandlerOptions = {}): RequestListener {
  const settings = readHandlerOptions(options);
  return appFor(engine, settings, settings.ownerOf === undefined);
}

type Settings = Checked<typeof handlerOptions> & { ownerOf: OwnerOf | undefined };

/** @internal */
export function readHandlerOptions(options: HandlerOptions): Settings {
  const settings = readOptions(handlerOptions, options, "the server's options");
  const { apiKeys, owner, cors } = settings;
  if (owner && apiKeys.length > 0) throw invalid("either apiKeys or owner", "the server's options", "both");
  const ownerOf = owner ?? (apiKeys.length > 0 ? ownerByKey(apiKeys) : undefined);
  if (cors.includes("*") && !ownerOf) throw invalid("API keys, since any page could then use the server,", "cors", "*");
  return { ...settings, ownerOf };
}

/** @internal */
export function appFor(engine: LocalEngine | undefined, settings: Settings, isLocalOnly: boolean): RequestListener {
  const {
    embedder,
    reranker,
    cors,
    log,
    ownerOf,
    store = memoryStore({ ttlMs: 3_600_000, maxBytes: 2 ** 28 }),
  } = settings;
  if (engine !== undefined || !(embedder || reranker))
    is.having<LocalEngine>("complete")(engine as LocalEngine, "engine");
  const modelName = settings.modelName ?? engine?.model.name ?? "";
  const names = [engine && modelName, embedder?.model.name, reranker?.model.name].filter((name) => name !== undefined);
  const models = names.map(describeModel);
  const metrics = new Metrics();

  const app: Express = express().disable("x-powered-by").disable("etag").use(logRequests(log));
  if (isLocalOnly) app.use(refuseForeigners(cors));
  app.use(allowPages(cors)).get("/health", (_request, response) => void response.json({ status: "ok" }));
  if (ownerOf) app.use(requireOwner(ownerOf));
  if (engine)
    app.get("/metrics", (_request, response) => void response.type(METRICS_TYPE).send(metrics.render(engine.stats())));
  return app
    .get("/v1/models", (_request, response) => void response.json({ object: "list", data: models, has_more: false }))
    .get(
      "/v1/models/*name",
      ({ params }, response) => void response.json(models.find(({ id }) => id === params.name.join("/")) ?? models[0]),
    )
    .use(express.json({ limit: MAX_BODY_BYTES[engine?.takesImages ? "images" : "text"], type: () => true }))
    .use(modelRoutes({ ...settings, engine, modelName, store, metrics, ignore: logIgnoredOnce(log) }))
    .use(({ method }) => {
      throw new ApiError(404, "unknown_url", `There is nothing to ${method} at this path`);
    })
    .use(sendError);
}

function readKey(key: string, name: string): string {
  if (is.string()(key, name) === "") throw invalid("some text", name, key);
  return key;
}

/** With the fields of both OpenAI and Anthropic. */
function describeModel(id: string): { id: string } & Record<string, unknown> {
  return {
    id,
    object: "model",
    created: secondsNow(),
    owned_by: "kvchat",
    type: "model",
    display_name: id,
    created_at: new Date().toISOString(),
  };
}

const sendError: ErrorRequestHandler = (cause, { path, headers }, response, _next) => {
  const error = ApiError.from(cause);
  const body = path.startsWith("/v1/messages") || headers["anthropic-version"] ? error.anthropicBody : error.body;
  outcomeOf(response).code = error.code;
  if (response.headersSent) {
    eventsTo(response)(body, "error");
    return void response.end();
  }
  if (error.status === 429) response.set("Retry-After", "1");
  response.status(error.status).json(body);
};
