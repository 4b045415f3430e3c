import type { Memory } from "../kv/memory";
import type { Job, RunningJob } from "./job";
import { StepTimes } from "./step-times";
import { Tallies } from "./tallies";

/** The most guessed tokens in one step, over all streams. */
export const MAX_GUESSES = 15;

export interface Guess {
  tokens: Int32Array;
  /** For each token, how often guesses of its kind are right if those before them are. */
  priors: readonly number[];
}

/** Whether to spend `milliseconds` on one more guess, of any of the kinds in `next`, after those with these `priors`. */
export type IsWorthMore = (priors: readonly number[], next: readonly number[], milliseconds: number) => boolean;

export interface Drafter {
  /** A job's guesses may come only from its own tokens. */
  guess(running: RunningJob, isWorthMore: IsWorthMore): Guess | undefined | Promise<Guess | undefined>;
  /** Drops what it holds of prompts whose claims are void. */
  purge?(): void;
  dispose(): Promise<void>;
}

/** What a step did for one stream. */
export type Outcome = { running: RunningJob; guessed: number; confirmed: number; sampled: number };

/** Guesses must promise this much more than a plain step, as the estimates are rough. */
const MIN_GAIN = 1.08;
/**
 * Each sequence has an account of the time that guessing has saved it, in plain steps. Nobody guesses while one is
 * overdrawn, so guessing can cost a stream no more than the opening balance and then the allowance for each step.
 */
const ACCOUNT = { opening: 3, allowance: 0.012, least: -6, most: 12 };

/** Decides how many tokens to guess, from how often guesses are right and what steps have cost. */
export class Speculator {
  readonly #tallies = new WeakMap<Job, Tallies>();
  readonly #lastGuesses = new WeakMap<Job, Guess | undefined>();
  /** By the number of streams. */
  readonly #times = new Map<number, StepTimes>();
  /** By sequence. */
  readonly #balances = new Map<number, number>();

  constructor(
    readonly drafter: Drafter,
    private readonly memory: Pick<Memory, "maxGuesses" | "needsEvenGuesses">,
  ) {}

  /** Writes guesses after each job's known tokens, and returns how many of each to verify. */
  async guess(streams: readonly RunningJob[]): Promise<number[]> {
    const times = this.#timesOf(streams.length);
    const mayGuess = !times.needsPlainStep && streams.every((running) => this.#balanceOf(running) >= 0);
    const counts: number[] = [];
    for (const running of streams) {
      this.#lastGuesses.delete(running.job);
      counts.push(mayGuess && !running.job.ended ? await this.#guessFor(running, streams.length, times) : 0);
    }
    return this.memory.needsEvenGuesses ? counts.fill(Math.min(...counts)) : counts;
  }

  /** Takes in a step of nothing but streams, and the time that went on guessing before it. */
  learn(outcomes: readonly Outcome[], guessingMs: number, stepMs: number): void {
    const times = this.#timesOf(outcomes.length);
    const guesses = outcomes.reduce((sum, { guessed }) => sum + guessed, 0);
    times.record(guesses, stepMs);
    const spent = (guesses > 0 ? stepMs / times.plainMs : 1) + guessingMs / times.plainMs;
    for (const { running, guessed, confirmed, sampled } of outcomes) {
      const balance = this.#balanceOf(running) + 1 + confirmed - spent + ACCOUNT.allowance;
      this.#balances.set(running.sequence.id, Math.min(ACCOUNT.most, Math.max(ACCOUNT.least, balance)));
      const last = this.#lastGuesses.get(running.job);
      // A guess that was not verified is still checked against the sampled token, which costs nothing.
      const hits = confirmed + (confirmed === guessed && last?.tokens[confirmed] === sampled ? 1 : 0);
      if (last) this.#talliesOf(running.job).record(last.priors.slice(0, confirmed + 1), hits);
    }
  }

  /** Reckons as if every stream guessed alike, since each one's guesses delay all the others. */
  async #guessFor(running: RunningJob, streams: number, times: StepTimes): Promise<number> {
    const { job } = running;
    const tallies = this.#talliesOf(job);
    const unwritten = job.contents.tokens.length - job.length - 1;
    const room = Math.min(unwritten, Math.floor(MAX_GUESSES / streams), this.memory.maxGuesses);
    const chancesOf = (priors: readonly number[]): number[] => priors.map((prior) => tallies.chance(prior));
    const speed = (chances: readonly number[], draftMs: number): number =>
      expectedTokens(chances) / (times.cost(streams * chances.length) + (streams * draftMs) / times.plainMs);
    const guess = await this.drafter.guess(running, (priors, next, milliseconds) => {
      const [chances, spent] = [chancesOf(priors), priors.length * milliseconds];
      const withMore = speed([...chances, tallies.chance(...next)], spent + milliseconds);
      return priors.length < room && withMore > Math.max(1, speed(chances, spent));
    });
    this.#lastGuesses.set(job, guess);
    if (guess === undefined) return 0;
    const chances = chancesOf(guess.priors.slice(0, Math.max(0, room)));
    const speeds = [MIN_GAIN, ...chances.map((_, index) => speed(chances.slice(0, index + 1), 0))];
    const count = speeds.indexOf(Math.max(...speeds));
    job.contents.tokens.set(guess.tokens.subarray(0, count), job.length);
    return count;
  }

  #balanceOf({ sequence }: RunningJob): number {
    return this.#balances.get(sequence.id) ?? ACCOUNT.opening;
  }

  #timesOf(streams: number): StepTimes {
    const times = this.#times.get(streams) ?? new StepTimes();
    this.#times.set(streams, times);
    return times;
  }

  #talliesOf(job: Job): Tallies {
    const tallies = this.#tallies.get(job) ?? new Tallies();
    this.#tallies.set(job, tallies);
    return tallies;
  }
}

/** Tokens that all have one prior. */
export function guessOf(tokens: Int32Array, prior: number): Guess {
  return { tokens, priors: Array.from(tokens, () => prior) };
}

/** A step gives one token, and one more for each guess up to the first wrong one. */
function expectedTokens(chances: readonly number[]): number {
  return chances.reduceRight((rest, chance) => 1 + chance * rest, 1);
}
