import type * as sdk from "@ai-sdk/provider";
import type { ToolCall } from "../core/calls";
import { type Engine, expectEngine } from "../core/engine";
import type { JsonObject } from "../core/json";
import { toOpenAICall } from "../core/openai-shape";
import type { Reply } from "../core/reply";
import { finishReasonOf, fromOpenAITools, readOpenAIMessages } from "../protocols/messages";
import { resultText } from "../turn/tools/run-calls";
import {
  type Completion,
  type CompletionRequest,
  type CompletionSettings,
  complete,
} from "../turn/whole-history/complete";

export { type EncoderSettings, kvchatEmbedding, kvchatReranking } from "./ai-sdk-encoders";

type Part = sdk.LanguageModelV3StreamPart;

/**
 * An engine as a language model for Vercel's AI SDK. `settings` are defaults for every call, and
 * `providerOptions.kvchat` takes the same for one.
 *
 * @example
 * const { text } = await generateText({ model: kvchat(engine), prompt: "Hello" });
 */
export function kvchat(engine: Engine, settings: CompletionSettings = {}): sdk.LanguageModelV3 {
  expectEngine(engine);
  return {
    specificationVersion: "v3",
    provider: "kvchat",
    modelId: "kvchat",
    // Otherwise the SDK would fetch whatever address a message names. This way it reaches us, and is refused.
    supportedUrls: { "*/*": [/^https?:/i] },

    async doGenerate(call) {
      const completion = await complete(engine, toRequest(call, settings));
      call.abortSignal?.throwIfAborted();
      const { text, reasoning, toolCalls } = completion;
      const content: sdk.LanguageModelV3Content[] = toolCalls.map(toCallPart);
      if (text) content.unshift({ type: "text", text });
      if (reasoning) content.unshift({ type: "reasoning", text: reasoning });
      return { content, ...outcomeOf(completion), warnings: [] };
    },

    async doStream(call) {
      const reply = complete(engine, toRequest(call, settings));
      const parts = streamParts(reply, call.abortSignal);
      const stream = new ReadableStream<Part>({
        async pull(controller) {
          const { done, value } = await parts.next();
          if (done) controller.close();
          else controller.enqueue(value);
        },
        cancel: () => reply.abort(),
      });
      reply.catch(() => {});
      return { stream };
    },
  };
}

async function* streamParts(reply: Reply<unknown, Completion>, signal?: AbortSignal): AsyncGenerator<Part> {
  yield { type: "stream-start", warnings: [] };
  let open: "text" | "reasoning" | undefined;
  let block = 0;
  const begun = new Set<string>();
  try {
    for await (const event of reply.events()) {
      if (open && open !== event.type) yield { type: `${open}-end`, id: String(block++) };
      if (event.type === "text" || event.type === "reasoning") {
        if (open !== event.type) yield { type: `${event.type}-start`, id: String(block) };
        open = event.type;
        yield { type: `${open}-delta`, id: String(block), delta: event.text };
      } else {
        const { id, name: toolName, arguments: delta } = event.call;
        open = undefined;
        if (!begun.has(id)) yield { type: "tool-input-start", id, toolName };
        begun.add(id);
        if (event.type === "toolCallDelta") yield { type: "tool-input-delta", id, delta };
        else yield* [{ type: "tool-input-end", id } as const, toCallPart(event.call)];
      }
    }
  } catch (error) {
    return yield { type: "error", error };
  }
  signal?.throwIfAborted();
  if (open) yield { type: `${open}-end`, id: String(block) };
  yield { type: "finish", ...outcomeOf(await reply) };
}

function toRequest(call: sdk.LanguageModelV3CallOptions, settings: CompletionSettings): CompletionRequest {
  const { temperature, topP, topK, seed, presencePenalty, frequencyPenalty, responseFormat: format, toolChoice } = call;
  const sampling = { temperature, topP, topK, seed, presencePenalty, frequencyPenalty };
  const given = { ...sampling, maxTokens: call.maxOutputTokens, stop: call.stopSequences };
  return {
    ...settings,
    ...call.providerOptions?.kvchat,
    ...Object.fromEntries(Object.entries(given).filter(([, value]) => value !== undefined)),
    messages: readOpenAIMessages(call.prompt.flatMap(toOpenAIShape)),
    tools: fromOpenAITools(call.tools?.map((t) => (t.type === "function" ? { ...t, parameters: t.inputSchema } : t))),
    toolChoice: toolChoice?.type === "tool" ? { name: toolChoice.toolName } : toolChoice?.type,
    schema: format?.type === "json" ? ((format.schema as JsonObject | undefined) ?? { type: "object" }) : undefined,
    signal: call.abortSignal,
  };
}

function toOpenAIShape(message: sdk.LanguageModelV3Message): unknown[] {
  if (message.role === "tool") {
    const results = message.content.filter((part) => part.type === "tool-result");
    return results.map((part) => ({ role: "tool", tool_call_id: part.toolCallId, content: outputText(part.output) }));
  }
  if (message.role !== "assistant") return [message];
  const calls = message.content.filter((part) => part.type === "tool-call");
  return [
    {
      role: "assistant",
      content: message.content.filter(({ type }) => type !== "reasoning" && type !== "tool-call"),
      reasoning: message.content.map((part) => (part.type === "reasoning" ? part.text : "")).join(""),
      tool_calls: calls.map(({ toolCallId: id, toolName: name, input }) =>
        toOpenAICall({ id, name, arguments: resultText(input ?? {}) }),
      ),
    },
  ];
}

function outputText(output: sdk.LanguageModelV3ToolResultOutput): unknown {
  if (output.type === "execution-denied") return output.reason ?? "The call was denied";
  return output.type === "content" ? output.value : resultText(output.value);
}

function toCallPart({ id, name, arguments: input }: ToolCall): sdk.LanguageModelV3ToolCall {
  return { type: "tool-call", toolCallId: id, toolName: name, input };
}

type Outcome = Pick<sdk.LanguageModelV3GenerateResult, "usage" | "finishReason" | "providerMetadata">;

function outcomeOf({ usage, reasoningTokens: reasoning, stopReason, window }: Completion): Outcome {
  const { promptTokens: total, cachedTokens: cacheRead } = usage;
  const reason = finishReasonOf(stopReason);
  return {
    finishReason: { unified: reason === "tool_calls" ? "tool-calls" : reason, raw: stopReason },
    providerMetadata: { kvchat: { omittedMessages: window.omitted } },
    usage: {
      inputTokens: { total, cacheRead, noCache: total - cacheRead, cacheWrite: undefined },
      outputTokens: { total: usage.generatedTokens, text: usage.generatedTokens - reasoning, reasoning },
    },
  };
}
