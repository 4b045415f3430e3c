import { findContinuation } from "../llama/tokenizer";
import type { RunningJob } from "./job";
import { type Drafter, type Guess, MAX_GUESSES } from "./speculator";

/** A longer match is likelier to go on. */
const MATCHES = [
  { length: 2, prior: 0.2 },
  { length: 4, prior: 0.5 },
  { length: 8, prior: 0.8 },
];

/** Guesses that the reply repeats what followed the last time its latest tokens occurred. */
export class HistoryDrafter implements Drafter {
  guess({ job }: RunningJob): Guess | undefined {
    const known = job.contents.tokens.subarray(0, job.length);
    let best: Guess | undefined;
    for (const { length, prior } of MATCHES) {
      const tokens = findContinuation(known, length, MAX_GUESSES + 1);
      // Most steps end at the first search: without a short match there is no long one.
      if (tokens.length === 0) break;
      // The key of an image is no token.
      if (tokens.every((token) => token >= 0)) best = { tokens, prior };
    }
    return best;
  }

  async dispose(): Promise<void> {}
}
