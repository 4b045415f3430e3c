import { defer, type Pending, settled } from "../core/lifetime";
import { onAbort } from "../core/signals";
import type { PrefixCache } from "../kv/prefix-cache";
import type { Context, DecodeResult } from "../llama/context";
import type { Scoped } from "../prompt/prompt";
import { stretchEnd } from "../prompt/spans";
import { Admission } from "./admission";
import type { Job, JobEnd, RunningJob } from "./job";
import { ALONE, Pacer, SHARED } from "./pacer";
import type { Speculator } from "./speculator";
import { TileSteps } from "./tile-steps";
import type { Vision } from "./vision";

/** How long background work runs before it gives the process a chance to exit. */
const BACKGROUND_SLICE_MS = 20;

/** One job's part of a step: `count` of its known tokens, and `guessed` more after them. */
type Share = { readonly running: RunningJob; readonly count: number; guessed: number };

/** Continuous batching: each step takes a token from every stream and a time-bounded chunk of prefill. */
export class Scheduler {
  readonly admission: Admission;
  readonly pacer: Pacer = new Pacer();
  readonly #errands: (() => Promise<void>)[] = [];
  readonly #tiles: TileSteps | undefined;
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

  /** Runs `task` between two steps, when it has the context to itself. */
  betweenSteps<T>(task: () => Promise<T> | T): Promise<T> {
    const { promise, resolve, reject } = defer<T>();
    this.#errands.push(() => Promise.resolve().then(task).then(resolve, reject));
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
  }

  /** The caller has its answer at once; the sequence is tidied after the step in flight. */
  #cancel(job: Job): void {
    job.end("cancelled");
    this.admission.withdraw(job);
    // A step that only streams or works ahead is short, and what it evaluates may still be of use.
    const isWasted = this.#inFlight.every(({ running }) => running.job.ended && running.job.output);
    if (isWasted && this.#inFlight.some(({ running }) => running.pending > 1)) this.context.interrupt();
  }

  async #runLoop(): Promise<void> {
    const { admission } = this;
    // Lets jobs that were submitted together start together.
    await Promise.resolve();
    while (!admission.isEmpty || this.#errands.length > 0) {
      for (const errand of this.#errands.splice(0)) await errand();
      if (admission.isStale) await admission.update();
      const going = admission.active.filter(({ job }) => !job.ended);
      const [atTile] = going.filter((running) => this.#tiles?.isReady(running));
      const shares = this.#shareOut(going.filter(({ nextMedia }) => !nextMedia));
      if (!atTile && shares.length === 0 && going.length > 0) await this.#sleep();
      if (shares.length > 0) await this.#step(shares).catch((error) => this.#failStep(shares, error));
      if (atTile && !atTile.job.ended && admission.active.includes(atTile)) await this.#stepTile(atTile);
      if (!admission.hasForeground && !admission.isEmpty) await this.#rest();
    }
    this.loop = undefined;
  }

  async #step(shares: readonly Share[]): Promise<void> {
    const startedAt = performance.now();
    const onlyStreams = shares.every(({ running }) => running.pending === 1 && running.job.output);
    const speculator = onlyStreams ? this.speculator : undefined;
    if (speculator) for (const share of shares) share.guessed = await speculator.guess(share.running, shares.length);
    // A job that ended while another's guesses were made has let go of its sampler.
    if (shares.some(({ running }) => running.job.ended)) return;

    const result = await this.#decode(shares);
    if (result.status === "full") return this.admission.makeRoom();
    if (result.status === "interrupted")
      return shares.forEach(({ running }) => void this.cache.rollBack(running.sequence));

    const elapsed = performance.now() - startedAt;
    const tokens = shares.reduce((sum, { count }) => sum + count, 0);
    if (!speculator) this.pacer.record(tokens, elapsed);
    else if (shares.length === 1) speculator.time(shares[0]?.guessed ?? 0, elapsed);
    this.#deliver(shares, result, speculator);
    for (const { job, sequence } of shares.map(({ running }) => running))
      if (this.#checkpointsOf(job).includes(sequence.length)) await this.cache.store(sequence);
  }

  async #stepTile(running: RunningJob): Promise<void> {
    try {
      if ((await this.#tiles?.step(running)) === "full") await this.admission.makeRoom();
    } catch (error) {
      this.#failStep([{ running }], error);
    }
  }

  /** While every running job waits for an image to be encoded. */
  async #sleep(): Promise<void> {
    if (this.#errands.length > 0) return;
    const { promise, resolve } = defer();
    this.#wake = resolve;
    // A job that came while others were being admitted has found nobody to wake.
    const timer = setTimeout(resolve, BACKGROUND_SLICE_MS);
    await promise;
    clearTimeout(timer);
  }

  /** Each stream gets its one token, and the prefills divide what the pace allows. */
  #shareOut(active: readonly RunningJob[]): Share[] {
    const prefills = active.filter(({ pending }) => pending > 1);
    const streams = active.length - prefills.length;
    const pace = streams === 0 && prefills.every(({ job }) => job.output && !job.background) ? ALONE : SHARED;
    const wanted = prefills.map(({ job, sequence }) => {
      const stop = this.#checkpointsOf(job).find((at) => at > sequence.length) ?? job.length;
      return Math.min(stop, job.length, stretchEnd(job.contents, sequence.length)) - sequence.length;
    });
    const counts = this.pacer.share(wanted, pace, this.context.info.batchSize - streams);
    const shares = active.map((running) => ({ running, count: counts[prefills.indexOf(running)] ?? 1, guessed: 0 }));
    return shares.filter(({ count }) => count > 0);
  }

  /** The lengths at which a prefill stops, to be saved. */
  #checkpointsOf(job: Job): readonly number[] {
    return this.cache.memory.needsCheckpoints ? job.contents.boundaries : [];
  }

  #decode(shares: readonly Share[]): Promise<DecodeResult> {
    this.#inFlight = shares;
    return this.context.decode(shares.map(({ running, count, guessed }) => running.run(count, guessed))).finally(() => {
      this.#inFlight = [];
    });
  }

  /** Hands each job its tokens, and removes the wrong guesses from its sequence. */
  #deliver(shares: readonly Share[], result: DecodeResult, speculator: Speculator | undefined): void {
    let rows = 0;
    for (const [index, { running, count, guessed }] of shares.entries()) {
      const [confirmed = 0, sampled = -1, firstRow] = [result.confirmed[index], result.sampled[index], rows];
      if (running.job.output && count === running.pending) rows += guessed + 1;
      speculator?.learn(running.job, guessed, confirmed, sampled);
      running.advance(count, confirmed, sampled, (row) => this.context.logits(firstRow + row));
      if (guessed > 0) this.cache.cells.cut(running.sequence, running.sequence.length);
    }
  }

  /** An unreferenced timer: if nothing else holds the process open, it exits here. */
  async #rest(): Promise<void> {
    const isDue = performance.now() - this.#lastRestAt >= BACKGROUND_SLICE_MS;
    if (!isDue || this.admission.isStale || this.#errands.length > 0) return;
    const { promise, resolve } = defer();
    const timer = setTimeout(resolve, 2).unref();
    this.#wake = resolve;
    await promise;
    clearTimeout(timer);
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
