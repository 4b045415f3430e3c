import type { Generation } from "./generation";
import type { Timings } from "./messages";

export function timingsOf(steps: readonly Generation[], startedAt: number): Timings {
  const round = (value: number): number => Math.round(value * 10) / 10;
  let [tokens, streamed] = [0, 0];
  for (const { firstTokenAt = 0, lastTokenAt = 0, usage, stopReason } of steps) {
    // The token that ends a reply takes a step too, though it is not counted as generated.
    tokens += Math.max(0, usage.generatedTokens - (stopReason === "end" || stopReason === "toolCalls" ? 0 : 1));
    streamed += lastTokenAt - firstTokenAt;
  }
  const firstTokenAt = steps[0]?.firstTokenAt;
  return Object.freeze({
    ...(firstTokenAt !== undefined && { firstTokenMs: round(firstTokenAt - startedAt) }),
    totalMs: round(performance.now() - startedAt),
    tokensPerSecond: streamed > 0 ? round((1000 * tokens) / streamed) : 0,
  });
}
