import { type Response, Router } from "express";
import { Journal } from "../conversation/journal";
import { hasCode } from "../core/errors";
import { expectString } from "../core/expect";
import type { JsonObject } from "../core/json";
import type { PromptMessage } from "../core/messages";
import { HttpError } from "../protocols/api-error";
import { finishReasonOf } from "../protocols/messages";
import { type Body, commonOptions, readBody, reasoningOf, schemaOf, unsupported } from "../protocols/parameters";
import { newId, OutputItems, readInputItems } from "../protocols/response-items";
import type { Store } from "../stores/store";
import type { Completion } from "../turn/complete";
import { type Backend, runCompletion, secondsNow, sendEvent } from "./exchange";

/** Each holds its whole history, which the window bounds, so it outlives the responses before it. */
interface Stored {
  response: JsonObject;
  messages: PromptMessage[];
}

const KNOWN = ["input", "instructions", "previous_response_id", "max_output_tokens", "text", "reasoning"];
const DEFAULTS = { truncation: "disabled", background: false, include: [], top_logprobs: 0 };

export function responses(backend: Backend, store: Store): Router {
  const journalOf = (id: unknown, response: Response): Journal =>
    new Journal({ store, id: id as string, owner: response.locals.owner });
  const missing = (id: unknown): HttpError => new HttpError(404, "not_found", `No response has the id ${id}`);
  const read = (id: unknown, response: Response): Promise<Stored> =>
    journalOf(id, response)
      .read(async ([record]) => record as unknown as Stored)
      .catch((error) => Promise.reject(hasCode(error, "NOT_FOUND") ? missing(id) : error));

  return Router()
    .get("/:id", async ({ params }, response) => {
      response.json((await read(params.id, response)).response);
    })
    .delete("/:id", async ({ params: { id } }, response) => {
      if (!(await journalOf(id, response).delete())) throw missing(id);
      response.json({ id, object: "response", deleted: true });
    })
    .post("/", async (request, response) => {
      const body = readBody(request.body, KNOWN, DEFAULTS);
      const { format, verbosity = "medium" } = (body.text ?? {}) as Body;
      if (verbosity !== "medium" && verbosity !== null) throw unsupported("text.verbosity");
      const earlier =
        body.previous_response_id === undefined ? [] : (await read(body.previous_response_id, response)).messages;
      const history = [...earlier, ...readInputItems(body.input ?? [])];
      const instructions =
        body.instructions === undefined
          ? []
          : [{ role: "system" as const, content: expectString(body.instructions, "instructions") }];
      const completionRequest = {
        ...commonOptions(body),
        messages: [...instructions, ...history],
        maxTokens: body.max_output_tokens as number,
        schema: schemaOf(format, "text.format"),
        reasoning: reasoningOf((body.reasoning as Body | undefined)?.effort, "reasoning.effort"),
      };

      const started = startedResponse(body, backend.modelName);
      let sequence = 0;
      const announce = (type: string, fields: JsonObject): void => {
        if (!body.stream) return;
        const opening = sequence === 0 ? ["response.created", "response.in_progress"] : [];
        for (const name of opening)
          sendEvent(response, { type: name, sequence_number: sequence++, response: started }, name);
        sendEvent(response, { type, sequence_number: sequence++, ...fields }, type);
      };
      const output = new OutputItems(announce);
      const completion = await runCompletion(backend, response, completionRequest, (event) => output.add(event));
      if (completion === undefined) return;
      output.close();
      const result = { ...started, ...outcomeOf(completion), output: output.items };
      const stored: Stored = { response: result, messages: [...history, completion.message] };
      if (result.store) await journalOf(result.id, response).append(stored as unknown as JsonObject);
      announce(`response.${result.status}`, { response: result });
      if (body.stream) response.end();
      else response.json(result);
    });
}

function startedResponse(body: Body, model: string): JsonObject & { id: string; store: boolean } {
  const echoed = {
    instructions: null,
    previous_response_id: null,
    max_output_tokens: null,
    temperature: null,
    top_p: null,
    metadata: {},
    tools: [],
    tool_choice: "auto",
    parallel_tool_calls: true,
    text: { format: { type: "text" } },
  };
  return {
    ...Object.fromEntries(
      Object.entries(echoed).map(([name, otherwise]) => [name, (body[name] as JsonObject) ?? otherwise]),
    ),
    id: newId("resp"),
    object: "response",
    created_at: secondsNow(),
    model,
    status: "in_progress",
    store: body.store !== false,
    error: null,
    incomplete_details: null,
    output: [],
  };
}

function outcomeOf({ usage, stopReason }: Completion): JsonObject & { status: string } {
  const isCut = finishReasonOf(stopReason) === "length";
  return {
    status: isCut ? "incomplete" : "completed",
    incomplete_details: isCut ? { reason: "max_output_tokens" } : null,
    usage: {
      input_tokens: usage.promptTokens,
      input_tokens_details: { cached_tokens: usage.cachedTokens },
      output_tokens: usage.generatedTokens,
      total_tokens: usage.promptTokens + usage.generatedTokens,
    },
  };
}
