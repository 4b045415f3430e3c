import { randomUUID } from "node:crypto";
import type { RequestHandler } from "express";
import { expectArray } from "../core/expect";
import type { ReplyEvent, TokenLogprob } from "../core/generation";
import { toOpenAICall, toOpenAIMessage } from "../core/openai-shape";
import { finishReasonOf, fromOpenAIMessages } from "../protocols/messages";
import { type Body, commonOptions, readBody, reasoningOf, schemaOf } from "../protocols/parameters";
import type { Completion, CompletionRequest } from "../turn/complete";
import { type Backend, runCompletion, secondsNow, sendEvent } from "./exchange";

const KNOWN = [
  "messages",
  "max_tokens",
  "max_completion_tokens",
  "stop",
  "seed",
  "frequency_penalty",
  "presence_penalty",
  "repeat_penalty",
  "logit_bias",
  "logprobs",
  "top_logprobs",
  "response_format",
  "reasoning_effort",
  "grammar",
];
const DEFAULTS = { n: 1, modalities: ["text"], verbosity: "medium" };

export function chatCompletions(backend: Backend): RequestHandler {
  return async (request, response) => {
    const body = readBody(request.body, KNOWN, DEFAULTS);
    const head = { id: `chatcmpl-${randomUUID()}`, created: secondsNow(), model: backend.modelName };
    const send = (fields: object): void => sendEvent(response, { ...head, object: "chat.completion.chunk", ...fields });
    const sendDelta = (delta: object, ending: object = {}): void => {
      const opening = !response.headersSent && { role: "assistant" };
      send({ choices: [{ index: 0, delta: { ...opening, ...delta }, finish_reason: null, ...ending }] });
    };
    let calls = 0;
    const onEvent = (event: ReplyEvent): void => {
      if (event.type === "text") sendDelta({ content: event.text });
      else if (event.type === "reasoning") sendDelta({ reasoning_content: event.text });
      else sendDelta({ tool_calls: [{ index: calls++, ...toOpenAICall(event.call) }] });
    };

    const completion = await runCompletion(backend, response, toRequest(body), body.stream ? onEvent : undefined);
    if (completion === undefined) return;
    const { message, stopReason, logprobs } = completion;
    const ending = {
      finish_reason: finishReasonOf(stopReason),
      logprobs: logprobs ? { content: logprobs.map(toLogprob), refusal: null } : null,
    };
    if (!body.stream) {
      const shown = {
        ...toOpenAIMessage(message),
        content: message.toolCalls && message.content === "" ? null : message.content,
        refusal: null,
      };
      response.json({
        ...head,
        object: "chat.completion",
        choices: [{ index: 0, message: shown, ...ending }],
        usage: usageOf(completion),
      });
      return;
    }
    sendDelta({}, ending);
    if ((body.stream_options as Body | undefined)?.include_usage) send({ choices: [], usage: usageOf(completion) });
    sendEvent(response, "[DONE]");
    response.end();
  };
}

function toRequest(body: Body): CompletionRequest {
  const { seed } = body;
  return {
    ...commonOptions(body),
    messages: fromOpenAIMessages(expectArray(body.messages as unknown[], "messages")),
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
  const entry = ({ text, logprob }: Omit<TokenLogprob, "top">): object => ({
    token: text,
    logprob,
    bytes: text.includes("\uFFFD") ? null : [...Buffer.from(text)],
  });
  return { ...entry(own), top_logprobs: top.map(entry) };
}

function usageOf({ usage }: Completion): object {
  return {
    prompt_tokens: usage.promptTokens,
    completion_tokens: usage.generatedTokens,
    total_tokens: usage.promptTokens + usage.generatedTokens,
    prompt_tokens_details: { cached_tokens: usage.cachedTokens },
  };
}
