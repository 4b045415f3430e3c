import type { Job } from "./job";

/** The most guessed tokens in one step, over all streams. */
export const MAX_GUESSES = 15;

export interface Guess {
  tokens: Int32Array;
  /** Guesses of one kind share a record of how often they are right. */
  kind: number;
}

export interface Drafter {
  /** For each kind of guess, the chance that a token is right, before any is seen. */
  readonly priors: readonly number[];
  /** Its own tokens are all that a job's guesses may come from. `wanted` gives the length worth having. */
  guess(job: Job, wanted: (kind: number) => number): Guess | undefined | Promise<Guess | undefined>;
  dispose(): Promise<void>;
}

interface Record {
  /** By kind: decaying counts of tokens that were right and of tokens that were tried. */
  right: number[];
  tried: number[];
  last: Guess | undefined;
}

const MIN_GAIN = 1.1;
const MEMORY = 0.8;
const PRIOR_WEIGHT = 2;
/** Each plain step moves the cost this far back to its prior, so that one bad reading is not final. */
const FORGIVENESS = 0.002;
const PRIOR_COST = 0.2;

/** Decides how many tokens to guess, from how often guesses are right and what verifying one has cost. */
export class Speculator {
  readonly #records = new WeakMap<Job, Record>();
  #plainMs = 0;
  /** Of one more token in a step, as a share of a plain step. */
  #cost = PRIOR_COST;

  constructor(readonly drafter: Drafter) {}

  /** Writes guesses after the job's known tokens, and returns how many to verify. */
  async guess(job: Job, streams: number): Promise<number> {
    const record = this.#recordOf(job);
    const room = Math.min(job.contents.tokens.length - job.length - 1, Math.floor(MAX_GUESSES / streams));
    // A guess delays every stream, though a step of many is slower to begin with.
    const cost = (this.#cost * streams) / (1 + this.#cost * (streams - 1));
    const wanted = (kind: number): number => bestLength(record.right[kind]! / record.tried[kind]!, cost, room);
    const guess = await this.drafter.guess(job, wanted);
    record.last = guess;
    const tokens = guess?.tokens.subarray(0, wanted(guess.kind)) ?? [];
    job.contents.tokens.set(tokens, job.length);
    return tokens.length;
  }

  /** A guess that was not verified is still checked against the sampled token, which costs nothing. */
  learn(job: Job, guessed: number, confirmed: number, sampled: number): void {
    const { last, right, tried } = this.#recordOf(job);
    if (last === undefined) return;
    const hits = confirmed + (confirmed === guessed && last.tokens[confirmed] === sampled ? 1 : 0);
    right[last.kind] = MEMORY * right[last.kind]! + hits;
    tried[last.kind] = MEMORY * tried[last.kind]! + Math.min(confirmed + 1, last.tokens.length);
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

  #recordOf(job: Job): Record {
    const { priors } = this.drafter;
    const record = this.#records.get(job) ?? {
      right: priors.map((prior) => prior * PRIOR_WEIGHT),
      tried: priors.map(() => PRIOR_WEIGHT),
      last: undefined,
    };
    this.#records.set(job, record);
    return record;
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
