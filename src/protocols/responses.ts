import { expectOneOf, invalid, is, isKey, optional } from "../core/checks";
import type { Claim } from "../core/claims";
import type { JsonObject } from "../core/json";
import { isWithin, MAX_DEPTH } from "../core/json";
import type { MessageInput, PromptMessage } from "../core/messages";
import { splitContinued } from "../core/messages";
import type { Completion } from "../turn/whole-history/complete";
import type { WindowPolicy } from "../turn/window/policy";
import { truncateHead } from "../turn/window/truncate-head";
import { finishReasonOf } from "./messages";
import { type Body, commonOptions, readBody, reasoningOf, schemaOf, unsupported, userOf } from "./parameters";
import { newId, OutputItems, readInputItems } from "./response-items";
import { type Send, secondsNow, type Translation } from "./translation";

/** The responses before this one, and the way to store it after them. */
export interface Chain {
  history: readonly MessageInput[];
  claim: Claim;
  save(response: JsonObject, added: readonly PromptMessage[]): Promise<void>;
}

const KNOWN = ["input", "instructions", "previous_response_id", "max_output_tokens", "text", "reasoning", "truncation"];
const MAX_METADATA_KEYS = 1024;
const DEFAULTS = { background: false, include: [], top_logprobs: 0 };
const UNFINISHED = { object: "response", status: "in_progress", error: null, incomplete_details: null, output: [] };
/** A response repeats these parameters, or gives their defaults. */
const UNSET = { instructions: null, previous_response_id: null, max_output_tokens: null };
const TOOLLESS = { tools: [], tool_choice: "auto", parallel_tool_calls: true };
const ECHOED = {
  ...UNSET,
  ...TOOLLESS,
  temperature: null,
  top_p: null,
  metadata: {},
  text: { format: { type: "text" } },
};

/** `policy` is the server's own. It serves `truncation: "auto"`, and requests that do not say. */
export async function modelResponse(
  given: unknown,
  { modelName: model, window: policy }: { modelName: string; window?: WindowPolicy },
  send: Send,
  openChain: (id: string, previousId: string | undefined) => Promise<Chain>,
): Promise<Translation> {
  const body = readBody(given, KNOWN, DEFAULTS);
  const { format, verbosity } = (body.text ?? {}) as Body;
  if ((verbosity ?? "medium") !== "medium") throw unsupported("text.verbosity");
  if (!isWithin(body.metadata, MAX_DEPTH, MAX_METADATA_KEYS))
    throw invalid(`at most ${MAX_METADATA_KEYS} keys`, "metadata", "more");
  const truncation = expectOneOf(body.truncation ?? (policy ? "auto" : "disabled"), "truncation", ["auto", "disabled"]);
  const [id, previousId] = [
    newId("resp"),
    optional(isKey)(body.previous_response_id as string, "previous_response_id"),
  ];
  const chain = await openChain(id, previousId);
  const inputs = readInputItems(body.input ?? []);
  const instructions = optional(is.string())(body.instructions as string, "instructions");
  const system = instructions === undefined ? [] : [{ role: "system" as const, content: instructions }];
  const echoed = Object.entries(ECHOED).map(([name, usual]) => [name, body[name] ?? usual] as [string, JsonObject]);
  const own = { id, created_at: secondsNow(), model, truncation, store: body.store !== false };
  const started = { ...Object.fromEntries(echoed), ...UNFINISHED, ...own };

  let sequence = 0;
  const sendEvent = (type: string, fields: object): void =>
    send({ type, sequence_number: sequence++, ...fields }, type);
  const announce = (type: string, fields: object): void => {
    if (!body.stream) return;
    if (sequence === 0)
      for (const name of ["created", "in_progress"]) sendEvent(`response.${name}`, { response: started });
    sendEvent(type, fields);
  };
  const output = new OutputItems(announce);
  return {
    request: {
      ...commonOptions(body),
      messages: [...system, ...chain.history, ...inputs],
      maxTokens: body.max_output_tokens as number,
      schema: schemaOf(format, "text.format"),
      reasoning: reasoningOf((body.reasoning as Body | undefined)?.effort, "reasoning.effort"),
      window: truncation === "auto" ? (policy ?? truncateHead()) : undefined,
      claim: own.store || previousId !== undefined ? chain.claim : undefined,
    },
    user: userOf(body),
    windowAdvice: 'send truncation: "auto"',
    onEvent: (event) => output.add(event),
    finish: async (completion) => {
      output.close();
      const result = { ...started, ...outcomeOf(completion), output: output.items };
      const { role, content, reasoning, toolCalls, tokenIds } = completion.message;
      const { before, text } = splitContinued(inputs);
      const added = [...before, { role, content: text + content, reasoning, toolCalls, ...(!text && { tokenIds }) }];
      if (result.store) await chain.save(result, added);
      announce(`response.${result.status}`, { response: result });
      return body.stream ? undefined : result;
    },
    // OpenAI reports an overflow within the stream, and agents look for it there before they compact.
    fail: ({ body: { error } }) => {
      if (!body.stream || (sequence === 0 && error.code !== "context_length_exceeded")) return false;
      announce("error", { code: error.code, message: error.message, param: error.param, error });
      announce("response.failed", { response: { ...started, status: "failed", error } });
      return true;
    },
  };
}

function outcomeOf({ usage, stopReason, window }: Completion): JsonObject & { status: string } {
  const isCut = finishReasonOf(stopReason) === "length";
  return {
    status: isCut ? "incomplete" : "completed",
    incomplete_details: isCut ? { reason: "max_output_tokens" } : null,
    omitted_messages: window.omitted,
    usage: {
      input_tokens: usage.promptTokens,
      input_tokens_details: { cached_tokens: usage.cachedTokens },
      output_tokens: usage.generatedTokens,
      total_tokens: usage.promptTokens + usage.generatedTokens,
    },
  };
}
