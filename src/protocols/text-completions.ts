import { randomUUID } from "node:crypto";
import * as v from "valibot";
import type { TokenLogprob } from "../core/generation";
import { type GenerationOptions, generationOptions } from "../core/generation-options";
import type { TextCompletion } from "../engines/local/raw-completion";
import { like, readBody, refused, unsupported } from "./body";
import { choicesOf, completionFields, flag, userOf } from "./fields";
import { finishReasonOf } from "./messages";
import { completionUsage } from "./openai-results";
import { type Surroundings, secondsNow, type Translation } from "./translation";

export type TextRequest = { prompt: string | Int32Array; options: GenerationOptions };

const MAX_CHOICES = 128;
const tokenIds = v.pipe(
  v.array(v.pipe(v.number(), v.integer(), v.minValue(0), v.maxValue(2 ** 31 - 1))),
  v.transform((ids) => Int32Array.from(ids)),
);
const prompts = v.pipe(
  v.unknown(),
  v.transform((given) => (Array.isArray(given) && typeof given[0] !== "number" ? given : [given])),
  v.array(v.lazy((given) => (Array.isArray(given) ? tokenIds : v.string()))),
  v.minLength(1),
);
const fields = {
  ...completionFields,
  prompt: prompts,
  logprobs: like(generationOptions.logprobs),
  echo: flag,
  suffix: refused((given) => given === ""),
  best_of: refused((given) => given === 1),
};

export function textCompletion(
  given: unknown,
  { modelName: model, send, ignore }: Surroundings,
): Translation<TextRequest, TextCompletion> {
  const body = readBody(fields, given, ignore);
  const choices = choicesOf(body);
  if (body.prompt.length * choices.length > MAX_CHOICES)
    throw unsupported("prompt", `: with n, it asks for over ${MAX_CHOICES} replies`);
  if (body.echo && (body.logprobs !== undefined || body.prompt.some((each) => typeof each !== "string")))
    throw unsupported("echo", ", with logprobs or token ids");
  const requests = body.prompt.flatMap((prompt) =>
    choices.map((own) => ({ prompt, options: { ...own, logprobs: body.logprobs } })),
  );
  const head = { id: `cmpl-${randomUUID()}`, object: "text_completion", created: secondsNow(), model };
  const written = requests.map(({ prompt }) => ({ echo: body.echo ? String(prompt) : "", offset: 0, tokens: 0 }));
  const choice = (
    index: number,
    text: string,
    logprobs: TokenLogprob[] | undefined,
    finish_reason: string | null,
  ): object => {
    const { echo = "", offset = 0, tokens = 0 } = written[index] ?? {};
    const chances = logprobs && chancesOf(logprobs, offset);
    written[index] = { echo: "", offset: offset + text.length, tokens: tokens + (logprobs?.length ?? 0) };
    return { index, text: echo + text, logprobs: chances ?? null, finish_reason };
  };
  return {
    requests,
    isStreamed: body.stream ?? false,
    user: userOf(body),
    onEvent: (event, index) =>
      body.stream &&
      event.type === "text" &&
      send({ ...head, choices: [choice(index, event.text, event.logprobs, null)] }),
    async finish(results) {
      const usage = completionUsage(results, choices.length);
      const endings = results.map(({ text, logprobs, stopReason }, index) =>
        choice(index, body.stream ? "" : text, logprobs?.slice(written[index]?.tokens), finishReasonOf(stopReason)),
      );
      if (!body.stream) return { ...head, choices: endings, usage };
      for (const ending of endings) send({ ...head, choices: [ending] });
      if (body.stream_options?.include_usage) send({ ...head, choices: [], usage });
      return void send("[DONE]");
    },
  };
}

function chancesOf(logprobs: readonly TokenLogprob[], start: number): object {
  let end = start;
  return {
    tokens: logprobs.map(({ text }) => text),
    token_logprobs: logprobs.map(({ logprob }) => logprob),
    top_logprobs: logprobs.map(({ top }) => Object.fromEntries(top.map(({ text, logprob }) => [text, logprob]))),
    text_offset: logprobs.map(({ text }) => {
      end += text.length;
      return end - text.length;
    }),
  };
}
