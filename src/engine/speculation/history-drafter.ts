import { addon } from "../../../binding/load";
import type { Job } from "../job";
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
      const tokens = new Int32Array(MAX_GUESSES + 1);
      const length = addon().draftFromHistory(known, MATCH_LENGTHS[kind]!, tokens);
      if (length === 0) break;
      best = { tokens: tokens.subarray(0, length), kind };
    }
    return best;
  }

  async dispose(): Promise<void> {}
}
