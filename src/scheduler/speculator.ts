import type { Job, RunningJob } from "./job";

/** The most guessed tokens in one step, over all streams. */
export const MAX_GUESSES = 15;

export interface Guess {
  tokens: Int32Array;
  /** The chance that a token is right, before any is seen. Guesses with the same prior share a tally. */
  prior: number;
}

export interface Drafter {
  /** A job's guesses may come only from its own tokens. `wanted` gives the length that is worth having. */
  guess(running: RunningJob, wanted: (prior: number) => number): Guess | undefined | Promise<Guess | undefined>;
  /** Drops what it holds of prompts whose claims are void. */
  purge?(): void;
  dispose(): Promise<void>;
}

/** Decaying counts of guessed tokens. */
type Tally = { right: number; tried: number };

const MIN_GAIN = 1.1;
const MEMORY = 0.8;
const PRIOR_WEIGHT = 2;
/** Each plain step moves the cost this far back to its prior, so that one bad reading is not final. */
const FORGIVENESS = 0.002;
const PRIOR_COST = 0.2;

/** Decides how many tokens to guess, from how often guesses are right and what verifying one has cost. */
export class Speculator {
  readonly #tallies = new WeakMap<Job, Map<number, Tally>>();
  readonly #lastGuesses = new WeakMap<Job, Guess | undefined>();
  #plainMs = 0;
  /** Of one more token in a step, as a share of a plain step. */
  #cost = PRIOR_COST;

  constructor(readonly drafter: Drafter) {}

  /** Writes guesses after the job's known tokens, and returns how many to verify. */
  async guess(running: RunningJob, streams: number): Promise<number> {
    const { job } = running;
    const room = Math.min(job.contents.tokens.length - job.length - 1, Math.floor(MAX_GUESSES / streams));
    // A guess delays every stream, though a step of many is slower to begin with.
    const cost = (this.#cost * streams) / (1 + this.#cost * (streams - 1));
    const wanted = (prior: number): number => {
      const { right, tried } = this.#tallyOf(job, prior);
      return bestLength(right / tried, cost, room);
    };
    const guess = await this.drafter.guess(running, wanted);
    this.#lastGuesses.set(job, guess);
    const tokens = guess?.tokens.subarray(0, wanted(guess.prior)) ?? [];
    job.contents.tokens.set(tokens, job.length);
    return tokens.length;
  }

  /** A guess that was not verified is still checked against the sampled token, which costs nothing. */
  learn(job: Job, guessed: number, confirmed: number, sampled: number): void {
    const last = this.#lastGuesses.get(job);
    if (last === undefined) return;
    const hits = confirmed + (confirmed === guessed && last.tokens[confirmed] === sampled ? 1 : 0);
    const tally = this.#tallyOf(job, last.prior);
    tally.right = MEMORY * tally.right + hits;
    tally.tried = MEMORY * tally.tried + Math.min(confirmed + 1, last.tokens.length);
  }

  /** Takes the time of a step of one stream, drafting included. */
  time(guessed: number, milliseconds: number): void {
    if (guessed === 0) {
      this.#plainMs += (milliseconds - this.#plainMs) * (this.#plainMs === 0 ? 1 : 0.2);
      this.#cost += (PRIOR_COST - this.#cost) * FORGIVENESS;
    } else if (this.#plainMs > 0) {
      const cost = Math.min(1, Math.max(0.01, (milliseconds / this.#plainMs - 1) / guessed));
      this.#cost += (cost - this.#cost) * 0.2;
    }
  }

  #tallyOf(job: Job, prior: number): Tally {
    const tallies = this.#tallies.get(job) ?? new Map<number, Tally>();
    const tally = tallies.get(prior) ?? { right: prior * PRIOR_WEIGHT, tried: PRIOR_WEIGHT };
    this.#tallies.set(job, tallies.set(prior, tally));
    return tally;
  }
}

/** The number of guesses that yields the most tokens for its time; 0 unless that is a clear gain. */
export function bestLength(chance: number, cost: number, room: number): number {
  let [best, bestGain] = [0, MIN_GAIN];
  for (let length = 1, expected = 1; length <= room; length++) {
    expected += chance ** length;
    const gain = expected / (1 + cost * length);
    if (gain > bestGain) [best, bestGain] = [length, gain];
  }
  return best;
}
