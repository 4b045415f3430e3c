import { Alarm } from "../core/alarm";
import { defer, type Pending, settled } from "../core/lifetime";
import { onAbort } from "../core/signals";
import type { PrefixCache } from "../kv/prefix-cache";
import type { Context, DecodeResult } from "../llama/context";
import type { Scoped } from "../prompt/prompt";
import { stretchEnd } from "../prompt/spans";
import { Admission } from "./admission";
import { Checkpointer } from "./checkpointer";
import type { Job, JobEnd, RunningJob } from "./job";
import { ALONE, Pacer, SHARED } from "./pacer";
import type { Outcome, Speculator } from "./speculator";
import { TileSteps } from "./tile-steps";
import type { Vision } from "./vision";

/** How long background work runs before it gives the process a chance to exit. */
const BACKGROUND_SLICE_MS = 20;
/** A run of errands may hold up the streams for a `slice`, if none is more than a `gap` after the last. */
const ERRANDS_MS = { slice: 40, gap: 8 };
/** The memory of freed cells goes back to the system once there are this many, and nothing has run for this long. */
const TRIM = { cells: 256, afterMs: 2000 };

/** One job's part of a step: `count` of its known tokens, and `guessed` more after them. */
type Share = { readonly running: RunningJob; readonly count: number; readonly guessed: number };

/** Continuous batching: each step takes a token from every stream and a time-bounded chunk of prefill. */
export class Scheduler {
  readonly admission: Admission;
  readonly pacer: Pacer = new Pacer();
  readonly #errands: { run(): Promise<void>; hasSequel: boolean }[] = [];
  readonly #trimming = new Alarm(() => this.betweenSteps(() => this.cache.cells.trim()).catch(() => {}));
  readonly #tiles: TileSteps | undefined;
  readonly #checkpointer: Checkpointer;
  loop: Pending;
  #inFlight: readonly Share[] = [];
  #lastRestAt = 0;
  #wake: (() => void) | undefined;

  constructor(
    private readonly context: Context,
    private readonly cache: PrefixCache,
    private readonly speculator: Speculator | undefined,
    vision?: Vision,
  ) {
    this.#tiles = vision && new TileSteps(vision, context, cache, () => this.#wake?.());
    this.admission = new Admission(cache);
    this.#checkpointer = new Checkpointer(cache);
  }

  async run(job: Job, signal: AbortSignal | undefined): Promise<JobEnd> {
    this.admission.add(job);
    const stopListening = onAbort(signal, () => this.#cancel(job));
    if (!job.background) this.#wake?.();
    this.loop ??= this.#runLoop();
    try {
      return await job.result;
    } finally {
      stopListening();
    }
  }

  /** Runs `task` between two steps, when it has the context to itself. With `hasSequel`, another is about to follow. */
  betweenSteps<T>(task: () => Promise<T> | T, hasSequel: boolean = false): Promise<T> {
    const { promise, resolve, reject } = defer<T>();
    this.#errands.push({ run: () => Promise.resolve().then(task).then(resolve, reject), hasSequel });
    this.#wake?.();
    this.loop ??= this.#runLoop();
    return promise;
  }

  /** See `PrefixCache.purge`. */
  purge(kept?: Scoped): Promise<number> {
    return this.betweenSteps(() => {
      this.admission.releaseFinished();
      this.speculator?.drafter.purge?.();
      return this.cache.purge(kept);
    });
  }

  /** Fails every job and waits for native work to end. */
  async stop(reason: unknown): Promise<void> {
    for (const job of this.admission.all()) {
      job.fail(reason);
      this.admission.withdraw(job);
    }
    if (this.#inFlight.length > 0) this.context.interrupt();
    this.#wake?.();
    await settled(() => [this.loop]);
    this.#trimming.clear();
  }

  /** The caller has its answer at once; the sequence is tidied after the step in flight. */
  #cancel(job: Job): void {
    job.end("cancelled");
    this.admission.withdraw(job);
    // A step that only streams or works ahead is short, and what it evaluates may still be of use.
    const isWasted = this.#inFlight.every(({ running }) => running.job.ended && running.job.output);
    // A batch of several sequences moves the recurrent states of others about, and must not stop halfway.
    const isSafe = this.#inFlight.length === 1 || !this.cache.memory.needsCheckpoints;
    if (isWasted && isSafe && this.#inFlight.some(({ running }) => running.pending > 1)) this.context.interrupt();
  }

  async #runLoop(): Promise<void> {
    const { admission } = this;
    // Lets jobs that were submitted together start together.
    await Promise.resolve();
    this.#trimming.clear();
    while (!admission.isEmpty || this.#errands.length > 0) {
      if (this.#errands.length > 0) await this.#runErrands();
      if (admission.isStale) await admission.update();
      const going = admission.active.filter(({ job }) => !job.ended);
      const [atTile] = going.filter((running) => this.#tiles?.isReady(running));
      const shares = this.#shareOut(going.filter(({ nextMedia }) => !nextMedia));
      // Every running job waits for an image. One that came while they were being admitted has found nobody to wake.
      if (!atTile && shares.length === 0 && going.length > 0) await this.#wait(BACKGROUND_SLICE_MS);
      if (shares.length > 0) await this.#step(shares).catch((error) => this.#failStep(shares, error));
      if (atTile && !atTile.job.ended && admission.active.includes(atTile)) await this.#stepTile(atTile);
      if (!admission.hasForeground && !admission.isEmpty) await this.#rest();
    }
    this.loop = undefined;
    if (this.cache.cells.freedCells >= TRIM.cells) this.#trimming.set(Date.now() + TRIM.afterMs);
  }

  /** With one errand between two steps, restoring a conversation beside a stream would take a step for each piece. */
  async #runErrands(): Promise<void> {
    const until = performance.now() + ERRANDS_MS.slice;
    do {
      const errands = this.#errands.splice(0);
      for (const { run } of errands) await run();
      if (!errands.some(({ hasSequel }) => hasSequel) || this.admission.isEmpty) return;
      await this.#wait(ERRANDS_MS.gap);
    } while (this.#errands.length > 0 && performance.now() < until);
  }

  async #step(shares: readonly Share[]): Promise<void> {
    const jobs = shares.map(({ running }) => running);
    if (!(await this.#checkpointer.around(jobs, () => this.#evaluate(shares)))) await this.admission.makeRoom();
  }

  /** False if the pool is full. */
  async #evaluate(planned: readonly Share[]): Promise<boolean> {
    const onlyStreams = planned.every(({ running }) => running.pending === 1 && running.job.output);
    const speculator = onlyStreams ? this.speculator : undefined;
    const guessingAt = performance.now();
    const guesses = speculator && (await speculator.guess(planned.map(({ running }) => running)));
    const shares = planned.map((share, index) => ({ ...share, guessed: guesses?.[index] ?? 0 }));
    // A job that ended while guesses were made has let go of its sampler.
    if (shares.some(({ running }) => running.job.ended)) return true;

    const startedAt = performance.now();
    const result = await this.#decode(shares);
    if (result.status === "full") return false;
    if (result.status === "interrupted") {
      for (const { running } of shares) this.cache.rollBack(running.sequence);
      return true;
    }

    const elapsed = performance.now() - startedAt;
    const outcomes = shares.map((share, index) => ({
      ...share,
      confirmed: result.confirmed[index] ?? 0,
      sampled: result.sampled[index] ?? -1,
    }));
    if (speculator) speculator.learn(outcomes, startedAt - guessingAt, elapsed);
    else
      this.pacer.record(
        shares.reduce((sum, { count }) => sum + count, 0),
        elapsed,
      );
    this.#deliver(outcomes);
    return true;
  }

  async #stepTile(running: RunningJob): Promise<void> {
    try {
      if ((await this.#tiles?.step(running)) === "full") await this.admission.makeRoom();
    } catch (error) {
      this.#failStep([{ running }], error);
    }
  }

  /** Ends early for an errand or a request. A wait that `mayExit` does not hold the process open. */
  async #wait(milliseconds: number, { mayExit = false } = {}): Promise<void> {
    if (this.#errands.length > 0) return;
    const { promise, resolve } = defer();
    this.#wake = resolve;
    const timer = setTimeout(resolve, milliseconds);
    if (mayExit) timer.unref();
    await promise;
    clearTimeout(timer);
  }

  /** Each stream gets its one token, and the prefills divide what the pace allows. */
  #shareOut(active: readonly RunningJob[]): Share[] {
    const prefills = active.filter(({ pending }) => pending > 1);
    const streams = active.length - prefills.length;
    const pace = streams === 0 && prefills.every(({ job }) => job.output && !job.background) ? ALONE : SHARED;
    const wanted = prefills.map((running) => {
      const { job, sequence } = running;
      const stop = this.#checkpointer.nextStop(running);
      return Math.min(stop, job.length, stretchEnd(job.contents, sequence.length)) - sequence.length;
    });
    const counts = this.pacer.share(wanted, pace, this.context.info.batchSize - streams);
    const shares = active.map((running) => ({ running, count: counts[prefills.indexOf(running)] ?? 1, guessed: 0 }));
    return shares.filter(({ count }) => count > 0);
  }

  #decode(shares: readonly Share[]): Promise<DecodeResult> {
    this.#inFlight = shares;
    return this.context.decode(shares.map(({ running, count, guessed }) => running.run(count, guessed))).finally(() => {
      this.#inFlight = [];
    });
  }

  /** Hands each job its tokens, and removes the wrong guesses from its sequence. */
  #deliver(outcomes: readonly (Share & Outcome)[]): void {
    let rows = 0;
    for (const { running, count, guessed, confirmed, sampled } of outcomes) {
      const firstRow = rows;
      if (running.job.output && count === running.pending) rows += guessed + 1;
      running.advance(count, confirmed, sampled, (row) => this.context.logits(firstRow + row));
      if (guessed > 0) this.cache.cells.dropGuesses(running.sequence);
    }
  }

  /** If nothing but background work holds the process open, it exits here. */
  async #rest(): Promise<void> {
    const isDue = performance.now() - this.#lastRestAt >= BACKGROUND_SLICE_MS;
    if (!isDue || this.admission.isStale || this.#errands.length > 0) return;
    await this.#wait(2, { mayExit: true });
    this.#lastRestAt = performance.now();
  }

  /** What the step's sequences hold is unknown. Other jobs, running or waiting, go on. */
  #failStep(shares: readonly Pick<Share, "running">[], error: unknown): void {
    for (const { running } of shares) {
      running.job.fail(error);
      this.admission.withdraw(running.job);
      this.cache.cells.cut(running.sequence, 0);
    }
  }
}
