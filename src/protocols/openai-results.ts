// Usage and log-probabilities, as OpenAI's endpoints give them.
import type { TokenLogprob, Usage } from "../core/generation";
import type { JsonObject } from "../core/json";

export function toLogprob({ top, ...own }: TokenLogprob): JsonObject {
  const entry = ({ text, logprob }: Omit<TokenLogprob, "top">): JsonObject => {
    return { token: text, logprob, bytes: text.includes("\uFFFD") ? null : [...Buffer.from(text)] };
  };
  return { ...entry(own), top_logprobs: top.map(entry) };
}

/** Each prompt has `choices` of the results, and counts once. */
export function completionUsage(
  results: readonly { usage: Usage; reasoningTokens?: number }[],
  choices: number,
): JsonObject {
  const sum = (counts: number[]): number => counts.reduce((a, b) => a + b, 0);
  const firsts = results.filter((_, index) => index % choices === 0);
  const cached = firsts.map((_, at) =>
    Math.min(...results.slice(at * choices, (at + 1) * choices).map(({ usage }) => usage.cachedTokens)),
  );
  const [prompt, completion] = [
    sum(firsts.map(({ usage }) => usage.promptTokens)),
    sum(results.map(({ usage }) => usage.generatedTokens)),
  ];
  return {
    prompt_tokens: prompt,
    completion_tokens: completion,
    total_tokens: prompt + completion,
    prompt_tokens_details: { cached_tokens: sum(cached) },
    completion_tokens_details: { reasoning_tokens: sum(results.map(({ reasoningTokens = 0 }) => reasoningTokens)) },
  };
}
