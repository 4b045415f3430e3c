import { randomUUID } from "node:crypto";
import * as v from "valibot";
import { invalid, isKey } from "../core/checks";
import type { Claim } from "../core/claims";
import { generationOptions } from "../core/generation-options";
import { isWithin, type JsonObject, MAX_DEPTH } from "../core/json";
import { type MessageInput, type PromptMessage, splitContinued } from "../core/messages";
import type { Completion } from "../turn/whole-history/complete";
import type { WindowPolicy } from "../turn/window/policy";
import { truncateHead } from "../turn/window/truncate-head";
import { like, maybe, readBody, refused } from "./body";
import {
  effort,
  flag,
  replyFormat,
  samplingFields,
  samplingOf,
  templateVariables,
  tokenLimit,
  userFields,
  userOf,
} from "./fields";
import { finishReasonOf } from "./messages";
import { OfferedTools, toolFields } from "./openai-tools";
import { inputItems, readInput } from "./response-input";
import { OutputItems } from "./response-output";
import { type Surroundings, secondsNow, type Translation } from "./translation";

/** The responses before this one, and the way to store it after them. */
export interface Chain {
  history: readonly MessageInput[];
  /** Those that came as items of the input, which last as the messages do. */
  tools: readonly object[];
  claim: Claim;
  save(response: JsonObject, added: readonly PromptMessage[], tools: readonly object[]): Promise<void>;
}

/** What the caller has stored. */
export interface Archive {
  chainFor(id: string, previousId: string | undefined): Promise<Chain>;
  item(id: string): Promise<unknown>;
}

const MAX_METADATA_KEYS = 1024;
const fields = {
  ...samplingFields,
  ...userFields,
  ...toolFields,
  input: maybe(inputItems),
  instructions: maybe(v.string()),
  previous_response_id: like(isKey),
  max_output_tokens: tokenLimit,
  text: maybe(v.object({ format: replyFormat, verbosity: v.optional(v.unknown()) })),
  reasoning: maybe(v.object({ effort })),
  truncation: maybe(v.picklist(["auto", "disabled"])),
  store: flag,
  include: maybe(v.array(v.string())),
  top_logprobs: like(generationOptions.logprobs),
  chat_template_kwargs: templateVariables,
  metadata: like((given: unknown, name) => {
    if (!isWithin(given, MAX_DEPTH, MAX_METADATA_KEYS))
      throw invalid(`at most ${MAX_METADATA_KEYS} keys`, name, "more");
  }),
  background: refused((given) => given === false),
  conversation: refused(),
  prompt: refused(),
};

const LOGPROBS = "message.output_text.logprobs";
const UNFINISHED = { object: "response", status: "in_progress", error: null, incomplete_details: null, output: [] };
/** A response repeats these parameters, or gives their defaults. */
const ECHOED = {
  instructions: null,
  previous_response_id: null,
  max_output_tokens: null,
  tools: [],
  tool_choice: "auto",
  parallel_tool_calls: true,
  temperature: null,
  top_p: null,
  metadata: {},
  text: { format: { type: "text" } },
};

/** `policy` is the server's own. It serves `truncation: "auto"`, and requests that do not say. */
export async function modelResponse(
  given: unknown,
  { modelName: model, send, ignore }: Surroundings,
  archive: Archive,
  policy: WindowPolicy | undefined,
): Promise<Translation> {
  const body = readBody(fields, given, ignore);
  const {
    instructions,
    previous_response_id: previousId,
    truncation = policy ? "auto" : "disabled",
    include = [],
  } = body;
  if (body.text?.verbosity) ignore("text.verbosity");
  for (const name of include) if (name !== LOGPROBS) ignore(`include[].${name}`);
  const id = `resp_${randomUUID().replaceAll("-", "")}`;
  const chain = await archive.chainFor(id, previousId);
  const inputs = await readInput(body.input ?? [], (item) => archive.item(item), ignore);
  const system = instructions === undefined ? [] : [{ role: "system" as const, content: instructions }];
  const echoed = Object.entries(ECHOED).map(([name, usual]) => [name, (given as JsonObject)[name] ?? usual]);
  const own = { id, created_at: secondsNow(), model, truncation, store: body.store !== false };
  const started = { ...Object.fromEntries(echoed), ...UNFINISHED, ...own };

  let [sequence, hasOutput] = [0, false];
  const announce = (type: string, more: object): void => {
    if (body.stream) send({ type, sequence_number: sequence++, ...more }, type);
  };
  const start = (): void => {
    for (const name of ["created", "in_progress"]) announce(`response.${name}`, { response: started });
  };
  const added = (body.input ?? []).flatMap((item) => (item.type === "additional_tools" ? item.tools : []));
  const current = [...(body.tools ?? []), ...added];
  const inherited = (chain.tools as typeof added).filter(({ name }) => !current.some((tool) => tool.name === name));
  const tools = new OfferedTools({ ...body, tools: [...current, ...inherited] }, ignore);
  const output = new OutputItems(id, tools, announce);
  const request = {
    ...samplingOf(body),
    ...tools.options,
    messages: [...system, ...chain.history, ...inputs],
    maxTokens: body.max_output_tokens,
    logprobs: include.includes(LOGPROBS) ? (body.top_logprobs ?? 0) : undefined,
    schema: body.text?.format,
    reasoning: body.reasoning?.effort,
    templateVariables: body.chat_template_kwargs,
    window: truncation === "auto" ? (policy ?? truncateHead()) : undefined,
    claim: own.store || previousId !== undefined ? chain.claim : undefined,
  };
  return {
    requests: [request],
    isStreamed: body.stream ?? false,
    user: userOf(body),
    windowAdvice: 'send truncation: "auto"',
    start,
    keepAlive: () => void (hasOutput || announce("response.in_progress", { response: started })),
    onEvent(event) {
      hasOutput = true;
      output.add(event);
    },
    async finish([completion]) {
      const result = { ...started, ...outcomeOf(completion), output: output.finish() };
      const { role, content, reasoning, toolCalls, tokenIds } = completion.message;
      const { before, text } = splitContinued(inputs);
      const messages = [...before, { role, content: text + content, reasoning, toolCalls, ...(!text && { tokenIds }) }];
      if (own.store) await chain.save(result, messages, added);
      announce(`response.${result.status}`, { response: result });
      return body.stream ? undefined : result;
    },
    // OpenAI reports an overflow within the stream, and agents look for it there before they compact.
    fail({ body: { error } }) {
      if (!body.stream || (sequence === 0 && error.code !== "context_length_exceeded")) return false;
      if (sequence === 0) start();
      announce("error", { code: error.code, message: error.message, param: error.param, error });
      announce("response.failed", { response: { ...started, status: "failed", error } });
      return true;
    },
  };
}

function outcomeOf({ usage, reasoningTokens, stopReason, window }: Completion): JsonObject & { status: string } {
  const isCut = finishReasonOf(stopReason) === "length";
  return {
    status: isCut ? "incomplete" : "completed",
    incomplete_details: isCut ? { reason: "max_output_tokens" } : null,
    omitted_messages: window.omitted,
    usage: {
      input_tokens: usage.promptTokens,
      input_tokens_details: { cached_tokens: usage.cachedTokens },
      output_tokens: usage.generatedTokens,
      output_tokens_details: { reasoning_tokens: reasoningTokens },
      total_tokens: usage.promptTokens + usage.generatedTokens,
    },
  };
}
