import { findContinuation } from "../llama/tokenizer";
import type { Job } from "./job";
import { type Drafter, type Guess, MAX_GUESSES } from "./speculator";

/** A longer match is likelier to go on. */
const MATCH_LENGTHS = [8, 4, 2];

/** Guesses that the reply repeats what followed the last time its latest tokens occurred. */
export class HistoryDrafter implements Drafter {
  readonly priors: readonly number[] = [0.8, 0.5, 0.2];

  guess(job: Job): Guess | undefined {
    const known = job.contents.tokens.subarray(0, job.length);
    let best: Guess | undefined;
    // Most steps end at the first search: without a short match there is no long one.
    for (let kind = MATCH_LENGTHS.length - 1; kind >= 0; kind--) {
      const tokens = findContinuation(known, MATCH_LENGTHS[kind]!, MAX_GUESSES + 1);
      if (tokens.length === 0) break;
      best = { tokens, kind };
    }
    return best;
  }

  async dispose(): Promise<void> {}
}
