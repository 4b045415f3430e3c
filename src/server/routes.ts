import { type Response, Router } from "express";
import type { Embedder } from "../encoders/embedder";
import type { Reranker } from "../encoders/reranker";
import type { LocalEngine } from "../engines/local/local-engine";
import { anthropicMessage } from "../protocols/anthropic-messages";
import { readMessagesRequest } from "../protocols/anthropic-request";
import { ApiError } from "../protocols/api-error";
import { type Ignore, unsupported } from "../protocols/body";
import { chatCompletion } from "../protocols/chat-completions";
import { embeddings, reranking } from "../protocols/embeddings";
import { modelResponse } from "../protocols/responses";
import { textCompletion } from "../protocols/text-completions";
import type { Surroundings, Translation } from "../protocols/translation";
import type { Store } from "../stores/store";
import { complete } from "../turn/whole-history/complete";
import { countPrompt } from "../turn/whole-history/request";
import type { WindowPolicy } from "../turn/window/policy";
import { closingOf, eventsTo, respond } from "./exchange";
import type { Metrics } from "./metrics";
import { outcomeOf } from "./request-log";
import { StoredResponses } from "./stored-responses";

export interface Backend {
  engine?: LocalEngine;
  embedder?: Embedder;
  reranker?: Reranker;
  modelName: string;
  window?: WindowPolicy;
  store: Store;
  metrics: Metrics;
  ignore: Ignore;
}

const FLAGS = { engine: "--model", embedder: "--embedder", reranker: "--reranker" };

/** The endpoints that run a model. They need the body parsed, and the owner known. */
export function modelRoutes(backend: Backend): Router {
  const { modelName, window, store, metrics, ignore } = backend;
  const loaded = <Part extends keyof typeof FLAGS>(part: Part): NonNullable<Backend[Part]> => {
    if (backend[part]) return backend[part];
    throw new ApiError(404, "model_not_found", `This server has no ${part}. Start it with ${FLAGS[part]}.`);
  };
  const around = (response: Response): Surroundings => ({ modelName, ignore, send: eventsTo(response) });
  const storedFor = (response: Response): StoredResponses =>
    new StoredResponses(loaded("engine"), store, response.locals.owner, closingOf(response));
  const chat = (response: Response, translation: Translation): Promise<void> => {
    const [engine, { windowAdvice = "start the server with --window truncate" }] = [loaded("engine"), translation];
    return respond(response, translation, metrics, (request, caller) =>
      complete(engine, { window, ...request, ...caller }, windowAdvice),
    );
  };
  const encode = async (
    response: Response,
    answer: (caller: { owner?: string; signal: AbortSignal }) => Promise<{ usage: { total_tokens: number } }>,
  ): Promise<void> => {
    const body = await answer({ owner: response.locals.owner, signal: closingOf(response) });
    const tokens = body.usage.total_tokens;
    outcomeOf(response).usage = { promptTokens: tokens, cachedTokens: 0, evaluatedTokens: tokens, generatedTokens: 0 };
    response.json(body);
  };

  return Router()
    .post("/v1/chat/completions", ({ body }, response) => chat(response, chatCompletion(body, around(response))))
    .post("/v1/messages", ({ body }, response) => chat(response, anthropicMessage(body, around(response))))
    .post("/v1/messages/count_tokens", async ({ body }, response) => {
      const { request, user } = readMessagesRequest(body, ignore);
      response.json({
        input_tokens: await countPrompt(loaded("engine"), { ...request, owner: response.locals.owner, scope: user }),
      });
    })
    .post("/v1/responses", async ({ body }, response) =>
      chat(response, await modelResponse(body, around(response), storedFor(response), window)),
    )
    .get("/v1/responses/:id", async ({ params: { id }, query }, response) => {
      if (query.stream === "true") throw unsupported("stream", ": a stored response comes whole");
      response.json((await storedFor(response).get(id)).response);
    })
    .delete("/v1/responses/:id", async ({ params: { id } }, response) => {
      await storedFor(response).delete(id);
      response.json({ id, object: "response", deleted: true });
    })
    .post("/v1/completions", ({ body }, response) => {
      const engine = loaded("engine");
      // Here the client writes the template itself, control tokens and all.
      return respond(
        response,
        textCompletion(body, around(response)),
        metrics,
        ({ prompt, options }, { owner, scope, watcher }) =>
          engine.complete(prompt, { ...options, owner, parseSpecial: true }, { ...watcher, scope }),
      );
    })
    .post("/v1/embeddings", ({ body }, response) =>
      encode(response, (caller) => embeddings(body, ignore, loaded("embedder"), caller)),
    )
    .post("/v1/rerank", ({ body }, response) =>
      encode(response, (caller) => reranking(body, ignore, loaded("reranker"), caller)),
    );
}
