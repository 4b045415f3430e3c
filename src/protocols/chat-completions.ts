import { randomUUID } from "node:crypto";
import type { ReplyEvent, TokenLogprob, Usage } from "../core/generation";
import { MAX_MESSAGES } from "../core/messages";
import { toOpenAICall, toOpenAIMessage } from "../core/openai-shape";
import type { CompletionRequest } from "../turn/whole-history/complete";
import { finishReasonOf, readOpenAIMessages } from "./messages";
import { type Body, commonOptions, readBody, reasoningOf, schemaOf, userOf } from "./parameters";
import { type Send, secondsNow, type Translation } from "./translation";

const KNOWN = `messages max_tokens max_completion_tokens stop seed frequency_penalty presence_penalty repeat_penalty
  logit_bias logprobs top_logprobs response_format reasoning_effort grammar`.split(/\s+/);
const DEFAULTS = { n: 1, modalities: ["text"], verbosity: "medium" };

export function chatCompletion(given: unknown, model: string, send: Send): Translation {
  const body = readBody(given, KNOWN, DEFAULTS);
  const head = { id: `chatcmpl-${randomUUID()}`, created: secondsNow(), model };
  let [chunks, calls] = [0, 0];
  const sendChunk = (fields: object): void => send({ ...head, object: "chat.completion.chunk", ...fields });
  const choice = (delta: object): object => ({ index: 0, delta: chunks++ ? delta : { role: "assistant", ...delta } });
  const deltaOf = (event: ReplyEvent): object => {
    if ("call" in event) return { tool_calls: [{ index: calls++, ...toOpenAICall(event.call) }] };
    return event.type === "text" ? { content: event.text } : { reasoning_content: event.text };
  };
  return {
    request: toRequest(body),
    user: userOf(body),
    onEvent: (event) => body.stream && sendChunk({ choices: [{ ...choice(deltaOf(event)), finish_reason: null }] }),
    finish: async ({ message, stopReason, logprobs, usage, window }) => {
      const { omitted: omitted_messages } = window;
      const chances = logprobs ? { content: logprobs.map(toLogprob), refusal: null } : null;
      const ending = { finish_reason: finishReasonOf(stopReason), logprobs: chances };
      if (!body.stream) {
        const content = message.toolCalls && message.content === "" ? null : message.content;
        const choices = [{ index: 0, message: { ...toOpenAIMessage(message), content, refusal: null }, ...ending }];
        return { ...head, object: "chat.completion", choices, usage: usageOf(usage), omitted_messages };
      }
      sendChunk({ choices: [{ ...choice({}), ...ending }], omitted_messages });
      if ((body.stream_options as Body | undefined)?.include_usage) sendChunk({ choices: [], usage: usageOf(usage) });
      return void send("[DONE]");
    },
  };
}

function toRequest(body: Body): CompletionRequest {
  const { seed } = body;
  return {
    ...commonOptions(body),
    messages: readOpenAIMessages(body.messages, MAX_MESSAGES),
    maxTokens: (body.max_completion_tokens ?? body.max_tokens) as number,
    stop: body.stop as string[],
    // OpenAI takes any 64-bit integer.
    seed: (Number.isInteger(seed) ? Math.abs(seed as number) % 2 ** 31 : seed) as number,
    frequencyPenalty: body.frequency_penalty as number,
    presencePenalty: body.presence_penalty as number,
    repeatPenalty: body.repeat_penalty as number,
    logitBias: body.logit_bias as Record<number, number>,
    logprobs: body.logprobs ? ((body.top_logprobs as number) ?? 0) : undefined,
    grammar: body.grammar as string,
    schema: schemaOf(body.response_format, "response_format"),
    reasoning: reasoningOf(body.reasoning_effort, "reasoning_effort"),
  };
}

function toLogprob({ top, ...own }: TokenLogprob): object {
  const entry = ({ text, logprob }: Omit<TokenLogprob, "top">): object => {
    return { token: text, logprob, bytes: text.includes("\uFFFD") ? null : [...Buffer.from(text)] };
  };
  return { ...entry(own), top_logprobs: top.map(entry) };
}

function usageOf(usage: Usage): object {
  return {
    prompt_tokens: usage.promptTokens,
    completion_tokens: usage.generatedTokens,
    total_tokens: usage.promptTokens + usage.generatedTokens,
    prompt_tokens_details: { cached_tokens: usage.cachedTokens },
  };
}
