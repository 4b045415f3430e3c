import { newCallId, readToolCall } from "../core/calls";
import { expectFunction, is, type Options, optional, readOptions } from "../core/checks";
import type { Engine, GenerationHooks, PromptRequest } from "../core/engine";
import { KvchatError } from "../core/errors";
import { emptyUsage, type Generation, type StopReason, type TokenLogprob } from "../core/generation";
import type { GenerationOptions } from "../core/generation-options";
import type { JsonObject } from "../core/json";
import { toOpenAIMessages, toOpenAITool } from "../core/openai-shape";
import { type Abortable, StatelessEngine } from "./stateless";

/** An instance of the official `openai` client. */
export interface OpenAIClient {
  chat: { completions: { create(body: never, options: { signal: AbortSignal }): PromiseLike<unknown> } };
}

const openaiOptions = {
  model: is.string(),
  /** The model's window, which the protocol has no way to ask for. */
  contextSize: is.integer(8),
  /** For window policies. Default: an estimate of one token for every three bytes. */
  countTokens: optional(is.callback<(text: string) => number | Promise<number>>(), estimateTokens),
};
export interface OpenAIEngineOptions extends Options<typeof openaiOptions> {}

type Logprob = { token: string; logprob: number };

interface Chunk {
  choices: {
    delta?: {
      content?: string | null;
      reasoning_content?: string | null;
      reasoning?: string | null;
      tool_calls?: { index?: number; id?: string; function?: { name?: string; arguments?: string } }[];
    };
    logprobs?: { content: (Logprob & { top_logprobs: Logprob[] })[] | null } | null;
    finish_reason?: string | null;
  }[];
  usage?: {
    prompt_tokens: number;
    completion_tokens: number;
    prompt_tokens_details?: { cached_tokens?: number };
  } | null;
}

/** OpenAI's own names, then those that llama-server and others add. An endpoint refuses what it lacks. */
const PARAMETERS: Partial<Record<keyof GenerationOptions, string>> = {
  temperature: "temperature",
  topP: "top_p",
  seed: "seed",
  stop: "stop",
  maxTokens: "max_completion_tokens",
  frequencyPenalty: "frequency_penalty",
  presencePenalty: "presence_penalty",
  logprobs: "top_logprobs",
  topK: "top_k",
  minP: "min_p",
  repeatPenalty: "repeat_penalty",
  grammar: "grammar",
};

/**
 * A remote model behind any OpenAI-compatible endpoint. Usage is what the endpoint reports.
 *
 * @example
 * const engine = openaiEngine(new OpenAI(), { model: "gpt-4.1-mini", contextSize: 128_000 });
 */
export function openaiEngine(client: OpenAIClient, options: OpenAIEngineOptions): Engine {
  expectFunction(client?.chat?.completions?.create, "the client's chat.completions.create");
  const { model, contextSize, countTokens } = readOptions(openaiOptions, options, "openaiEngine's options");
  return new OpenAIEngine(client, model, contextSize, async (text) => countTokens(text));
}

function estimateTokens(text: string): number {
  return Math.ceil(Buffer.byteLength(text) / 3);
}

class OpenAIEngine extends StatelessEngine {
  /** Endpoints name it differently, and some refuse any other name. Until one has sent reasoning, it is sent none. */
  #reasoningField: "reasoning" | "reasoning_content" | undefined;

  constructor(
    private readonly client: OpenAIClient,
    private readonly model: string,
    contextSize: number,
    countTokens: (text: string) => Promise<number>,
  ) {
    super(contextSize, countTokens);
  }

  protected async reply(request: PromptRequest, options: Abortable, { onEvent }: GenerationHooks): Promise<Generation> {
    const { signal } = options;
    const streaming = { stream: true, stream_options: { include_usage: true } };
    const messages = toOpenAIMessages(request).map(({ reasoning_content: reasoning, ...message }) =>
      reasoning && this.#reasoningField ? { ...message, [this.#reasoningField]: reasoning } : message,
    );
    const body = { model: this.model, ...streaming, messages, ...promptFields(request), ...optionFields(options) };
    const generation: Generation = { text: "", stopReason: "aborted", usage: emptyUsage() };
    const calls: { id: string; name: string; arguments: string }[] = [];
    const logprobs: TokenLogprob[] = [];
    let finish: string | undefined;
    try {
      const stream = (await this.client.chat.completions.create(body as never, { signal })) as AsyncIterable<Chunk>;
      for await (const { choices, usage } of stream) {
        const { delta = {}, logprobs: chances, finish_reason } = choices[0] ?? {};
        const parts = { reasoning: delta.reasoning_content ?? delta.reasoning, text: delta.content };
        if (parts.reasoning) this.#reasoningField = delta.reasoning_content ? "reasoning_content" : "reasoning";
        if (parts.reasoning || parts.text || delta.tool_calls) generation.lastTokenAt = performance.now();
        generation.firstTokenAt ??= generation.lastTokenAt;
        for (const type of ["reasoning", "text"] as const) {
          if (!parts[type]) continue;
          generation[type] = (generation[type] ?? "") + parts[type];
          onEvent?.({ type, text: parts[type] });
        }
        for (const { id, index = calls.length - (id ? 0 : 1), function: piece } of delta.tool_calls ?? []) {
          calls[index] ??= { id: id || newCallId(), name: piece?.name ?? "", arguments: "" };
          calls[index].arguments += piece?.arguments ?? "";
          if (piece?.arguments)
            onEvent?.({ type: "toolCallDelta", call: { ...calls[index], arguments: piece.arguments } });
        }
        const renamed = ({ token, logprob }: Logprob): Omit<TokenLogprob, "top"> => ({ text: token, logprob });
        for (const entry of chances?.content ?? [])
          logprobs.push({ ...renamed(entry), top: entry.top_logprobs.map(renamed) });
        finish = finish_reason ?? finish;
        if (!usage) continue;
        const { prompt_tokens: promptTokens, completion_tokens: generatedTokens } = usage;
        const cachedTokens = usage.prompt_tokens_details?.cached_tokens ?? 0;
        const evaluatedTokens = promptTokens - cachedTokens;
        generation.usage = { promptTokens, cachedTokens, evaluatedTokens, generatedTokens };
      }
      if (finish === undefined) throw new Error("the stream ended before the reply did");
      generation.stopReason = stopReasonOf(finish, calls.length, options);
      if (generation.stopReason === "toolCalls") generation.toolCalls = calls.filter(Boolean).map(readToolCall);
    } catch (cause) {
      if (!signal.aborted) throw remoteFailure(cause as Error);
    }
    for (const call of generation.toolCalls ?? []) onEvent?.({ type: "toolCall", call });
    return { ...generation, ...(options.logprobs !== undefined && { logprobs }) };
  }
}

function promptFields(request: PromptRequest): JsonObject {
  const { tools = [], toolChoice, schema, reasoning, templateVariables, parallelCalls } = request;
  const choice = typeof toolChoice === "object" ? { type: "function", function: toolChoice } : toolChoice;
  return {
    ...(tools.length > 0 && {
      tools: tools.map(toOpenAITool),
      tool_choice: choice,
      parallel_tool_calls: parallelCalls,
    }),
    ...(schema && { response_format: { type: "json_schema", json_schema: { name: "reply", schema } } }),
    ...(reasoning !== undefined && reasoning !== true && { reasoning_effort: reasoning || "none" }),
    ...(templateVariables && { chat_template_kwargs: templateVariables }),
  };
}

function optionFields({ signal: _signal, logitBias, ...options }: GenerationOptions): Record<string, unknown> {
  const fields: Record<string, unknown> = options.logprobs === undefined ? {} : { logprobs: true };
  const biases = Object.entries(logitBias ?? {}).map(([token, bias]) => [token, Math.max(-100, bias)]);
  if (logitBias) fields.logit_bias = Object.fromEntries(biases);
  for (const [name, value] of Object.entries(options)) {
    const parameter = PARAMETERS[name as keyof GenerationOptions];
    if (value === undefined) continue;
    if (parameter === undefined)
      throw new KvchatError("UNSUPPORTED", `openaiEngine has no way to send the option "${name}"`);
    fields[parameter] = value;
  }
  return fields;
}

function stopReasonOf(finish: string, calls: number, { maxTokens }: GenerationOptions): StopReason {
  if (finish === "length") return maxTokens === undefined ? "contextFull" : "maxTokens";
  if (finish === "content_filter") throw new Error("it filtered the reply");
  if (finish === "tool_calls" && calls === 0) throw new Error("it announced tool calls and sent none");
  return calls > 0 ? "toolCalls" : "end";
}

function remoteFailure(cause: Error & { code?: unknown; type?: unknown }): KvchatError {
  const overflows = cause.code === "context_length_exceeded" || cause.type === "exceed_context_size_error";
  return new KvchatError(overflows ? "CONTEXT_OVERFLOW" : "REMOTE_FAILED", `The endpoint failed: ${cause.message}`, {
    cause,
  });
}
