import { randomUUID } from "node:crypto";
import * as v from "valibot";
import type { ReplyEvent, TokenLogprob } from "../core/generation";
import { generationOptions } from "../core/generation-options";
import { MAX_MESSAGES } from "../core/messages";
import { toOpenAICall, toOpenAIMessage } from "../core/openai-shape";
import { like, readBody, refused } from "./body";
import {
  choicesOf,
  completionFields,
  effort,
  flag,
  replyFormat,
  templateVariables,
  tokenLimit,
  userOf,
} from "./fields";
import { finishReasonOf, readOpenAIMessages } from "./messages";
import { completionUsage, toLogprob } from "./openai-results";
import { OfferedTools, toolFields } from "./openai-tools";
import { type Surroundings, secondsNow, type Translation } from "./translation";

const fields = {
  ...completionFields,
  ...toolFields,
  /** They are read like those of a saved file. */
  messages: v.unknown(),
  max_completion_tokens: tokenLimit,
  logprobs: flag,
  top_logprobs: like(generationOptions.logprobs),
  response_format: replyFormat,
  reasoning_effort: effort,
  chat_template_kwargs: templateVariables,
  modalities: refused((given) => JSON.stringify(given) === '["text"]'),
  audio: refused(),
  functions: refused((given) => JSON.stringify(given) === "[]"),
};

/** What one choice of a stream has been sent so far. */
type Sent = { chunks: number; calls: string[]; logprobs: number };

export function chatCompletion(given: unknown, { modelName: model, send, ignore }: Surroundings): Translation {
  const body = readBody(fields, given, ignore);
  const common = {
    ...new OfferedTools(body, ignore).options,
    messages: readOpenAIMessages(body.messages, MAX_MESSAGES, (index) => `messages[${index}]`),
    maxTokens: body.max_completion_tokens ?? body.max_tokens,
    logprobs: body.logprobs ? (body.top_logprobs ?? 0) : undefined,
    schema: body.response_format,
    reasoning: body.reasoning_effort,
    templateVariables: body.chat_template_kwargs,
  };
  if ((body.messages as { name?: unknown }[]).some(({ name }) => name)) ignore("messages[].name");
  const head = { id: `chatcmpl-${randomUUID()}`, created: secondsNow(), model };
  const sent: Sent[] = [];
  const sentOf = (index: number): Sent => {
    sent[index] ??= { chunks: 0, calls: [], logprobs: 0 };
    return sent[index];
  };
  const sendChunk = (own: object): void => send({ ...head, object: "chat.completion.chunk", ...own });
  const choice = (index: number, delta: object, logprobs: TokenLogprob[] | undefined): object => {
    sentOf(index).logprobs += logprobs?.length ?? 0;
    // The role has a chunk to itself, since OpenAI's SDK counts the logprobs of a first chunk twice.
    if (sentOf(index).chunks++ === 0)
      sendChunk({ choices: [{ index, delta: { role: "assistant" }, logprobs: null, finish_reason: null }] });
    return { index, delta, logprobs: chancesOf(logprobs) };
  };
  return {
    requests: choicesOf(body).map((own) => ({ ...own, ...common })),
    isStreamed: body.stream ?? false,
    user: userOf(body),
    onEvent(event, index) {
      const delta = body.stream && deltaOf(event, sentOf(index).calls);
      if (delta)
        sendChunk({
          choices: [{ ...choice(index, delta, "text" in event ? event.logprobs : undefined), finish_reason: null }],
        });
    },
    async finish(results) {
      const [usage, omitted_messages] = [completionUsage(results, results.length), results[0]?.window.omitted];
      if (!body.stream) {
        const choices = results.map(({ message, stopReason, logprobs }, index) => {
          const content = message.toolCalls && message.content === "" ? null : message.content;
          return {
            index,
            message: { ...toOpenAIMessage(message), content, refusal: null },
            finish_reason: finishReasonOf(stopReason),
            logprobs: chancesOf(logprobs),
          };
        });
        return { ...head, object: "chat.completion", choices, usage, omitted_messages };
      }
      for (const [index, { stopReason, logprobs }] of results.entries()) {
        const last = choice(index, {}, logprobs?.slice(sentOf(index).logprobs));
        sendChunk({ choices: [{ ...last, finish_reason: finishReasonOf(stopReason) }], omitted_messages });
      }
      if (body.stream_options?.include_usage) sendChunk({ choices: [], usage });
      return void send("[DONE]");
    },
  };
}

/** `calls` has the ids of those that have begun. */
function deltaOf(event: ReplyEvent, calls: string[]): object | undefined {
  if (event.type === "text") return { content: event.text };
  if (event.type === "reasoning") return { reasoning_content: event.text };
  if (event.type !== "toolCallDelta") return undefined;
  const index = calls.indexOf(event.call.id);
  if (index >= 0) return { tool_calls: [{ index, function: { arguments: event.call.arguments } }] };
  return { tool_calls: [{ index: calls.push(event.call.id) - 1, ...toOpenAICall(event.call) }] };
}

function chancesOf(logprobs: TokenLogprob[] | undefined): object | null {
  return logprobs ? { content: logprobs.map(toLogprob), refusal: null } : null;
}
