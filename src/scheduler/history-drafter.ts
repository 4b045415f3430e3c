import { findContinuation } from "../llama/tokenizer";
import type { RunningJob } from "./job";
import { type Drafter, type Guess, guessOf, type IsWorthMore, MAX_GUESSES } from "./speculator";

/** A longer match is likelier to go on. */
const MATCHES = [
  { length: 2, prior: 0.2 },
  { length: 4, prior: 0.5 },
  { length: 8, prior: 0.8 },
];

/** Guesses that the reply repeats what followed the last time its latest tokens occurred. `otherwise` is better than a short match. */
export class HistoryDrafter implements Drafter {
  constructor(private readonly otherwise?: Drafter) {}

  guess(running: RunningJob, isWorthMore: IsWorthMore): ReturnType<Drafter["guess"]> {
    const known = running.job.contents.tokens.subarray(0, running.job.length);
    let best: Guess | undefined;
    for (const { length, prior } of this.otherwise ? MATCHES.slice(-1) : MATCHES) {
      const tokens = findContinuation(known, length, MAX_GUESSES + 1);
      // Most steps end at the first search: without a short match there is no long one.
      if (tokens.length === 0) break;
      // The key of an image is no token.
      if (tokens.every((token) => token >= 0)) best = guessOf(tokens, prior);
    }
    return best ?? this.otherwise?.guess(running, isWorthMore);
  }

  purge(): void {
    this.otherwise?.purge?.();
  }

  async dispose(): Promise<void> {
    await this.otherwise?.dispose();
  }
}
