import type { TokenLogprob } from "../core/generation";
import type { Tokenizer } from "../llama/tokenizer";

/** Logits this far below the largest add nothing to the sum in single precision. */
const NEGLIGIBLE = 25;

/** From the model's own distribution, before temperature, penalties or a grammar. */
export function logprobOf(token: number, logits: Float32Array, top: number, tokenizer: Tokenizer): TokenLogprob {
  const best: number[] = [];
  const count = Math.max(1, top);
  for (let id = 0, floor = -Infinity; id < logits.length; id++) {
    if (logits[id]! <= floor) continue;
    best.splice(best.findLastIndex((other) => logits[other]! >= logits[id]!) + 1, 0, id);
    best.length = Math.min(best.length, count);
    if (best.length === count) floor = logits[best.at(-1)!]!;
  }
  const largest = logits[best[0]!]!;
  let sum = 0;
  for (let id = 0; id < logits.length; id++)
    if (logits[id]! > largest - NEGLIGIBLE) sum += Math.exp(logits[id]! - largest);
  const describe = (id: number): Omit<TokenLogprob, "top"> => ({
    text: tokenizer.decode(Int32Array.of(id), true),
    logprob: logits[id]! - largest - Math.log(sum),
  });
  return { ...describe(token), top: best.slice(0, top).map(describe) };
}
