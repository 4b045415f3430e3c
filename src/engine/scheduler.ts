import type { PrefixCache } from "../cache/prefix-cache";
import { KvchatError } from "../errors";
import { defer, onAbort } from "../lifetime";
import type { Context, Run } from "../native/context";
import { Admission } from "./admission";
import type { Job, JobEnd } from "./job";
import { ALONE, Pacer, SHARED } from "./pacer";

/** How long background work runs before it gives the process a chance to exit. */
const BACKGROUND_SLICE_MS = 20;

/** Continuous batching: each step takes a token from every stream and a time-bounded chunk of prefill. */
export class Scheduler {
  readonly admission: Admission;
  readonly #pacer = new Pacer();
  #loop: Promise<void> | undefined;
  #inFlight: readonly Job[] = [];
  #lastRestAt = 0;
  #wake: (() => void) | undefined;

  constructor(
    private readonly context: Context,
    private readonly cache: PrefixCache,
    /** Called between steps, when the context is free to be read. */
    private readonly onPause: () => void,
  ) {
    this.admission = new Admission(cache);
  }

  get running(): boolean {
    return this.#loop !== undefined;
  }

  async run(job: Job, signal: AbortSignal | undefined): Promise<JobEnd> {
    this.admission.add(job);
    const stopListening = onAbort(signal, () => this.#cancel(job));
    if (!job.options.background) this.#wake?.();
    this.#loop ??= this.#runLoop();
    try {
      return await job.result;
    } finally {
      stopListening();
    }
  }

  async drained(): Promise<void> {
    while (this.#loop) await this.#loop;
  }

  /** Fails every job and waits for native work to end. */
  async stop(reason: unknown): Promise<void> {
    this.#failAll(reason);
    if (this.#inFlight.length > 0) this.context.interrupt();
    this.#wake?.();
    await this.drained();
  }

  /** The caller has its answer at once; the sequence is tidied after the step in flight. */
  #cancel(job: Job): void {
    job.end("cancelled");
    this.admission.withdraw(job);
    // A step that only streams or works ahead is short, and what it evaluates may still be of use.
    const isWasted = this.#inFlight.every((other) => other.ended && other.options.output);
    if (isWasted && this.#inFlight.some((other) => other.pending > 1)) this.context.interrupt();
  }

  async #runLoop(): Promise<void> {
    const { admission } = this;
    // Lets jobs that were submitted together start together.
    await Promise.resolve();
    while (!admission.isEmpty) {
      try {
        if (admission.isStale) await admission.update();
        const jobs = admission.active.filter((job) => !job.ended);
        if (jobs.length > 0) await this.#step(jobs);
        this.onPause();
        if (!admission.hasForeground && !admission.isEmpty) await this.#rest();
      } catch (error) {
        for (const { sequence } of admission.active) this.cache.clear(sequence!);
        this.#failAll(error);
      }
    }
    this.#loop = undefined;
  }

  async #step(candidates: readonly Job[]): Promise<void> {
    const counts = this.#tokenCounts(candidates);
    const jobs = candidates.filter((job) => counts.get(job));
    const runs = jobs.map((job): Run => {
      const { id, length } = job.sequence!;
      const end = length + counts.get(job)!;
      const sampler = end === job.length ? job.options.output?.sampler : undefined;
      return { sequence: id, tokens: job.contents.tokens.subarray(length, end), sampler };
    });
    const startedAt = performance.now();
    this.#inFlight = jobs;
    const { status, sampled } = await this.context.decode(runs).finally(() => {
      this.#inFlight = [];
    });
    if (status === "full") return this.admission.makeRoom();
    if (status === "interrupted") return jobs.forEach((job) => void this.cache.rollBack(job.sequence!));

    this.#pacer.record(
      runs.reduce((sum, { tokens }) => sum + tokens.length, 0),
      performance.now() - startedAt,
    );
    const reached = jobs.filter((job, index) => this.#advance(job, counts.get(job)!, sampled[index]!));
    for (const job of reached) await this.cache.store(job.sequence!);
  }

  #tokenCounts(jobs: readonly Job[]): Map<Job, number> {
    const streams = jobs.filter((job) => job.pending === 1);
    const prefills = jobs.filter((job) => job.pending > 1);
    const pace =
      streams.length === 0 && prefills.every((job) => job.options.output && !job.options.background) ? ALONE : SHARED;
    const wanted = prefills.map((job) => this.#nextStop(job) - job.sequence!.length);
    const shares = this.#pacer.share(wanted, pace, this.context.info.batchSize - streams.length);
    return new Map([
      ...streams.map((job) => [job, 1] as const),
      ...prefills.map((job, i) => [job, shares[i]!] as const),
    ]);
  }

  #nextStop(job: Job): number {
    if (!this.cache.needsCheckpoints) return job.length;
    return job.contents.boundaries.find((at) => at > job.sequence!.length && at < job.length) ?? job.length;
  }

  /** Returns whether the job has reached a place for a checkpoint. */
  #advance(job: Job, count: number, token: number): boolean {
    const sequence = job.sequence!;
    job.evaluatedTokens += Math.max(0, Math.min(count, job.promptLength - sequence.length));
    sequence.length += count;
    if (job.options.output) sequence.settled = sequence.length;
    if (!job.ended && job.pending === 0) {
      if (!job.options.output) job.end("done");
      else if (token >= 0) job.accept(token);
      else job.fail(new KvchatError("INVALID_ARGUMENT", "No token can follow: the options rule out every one"));
    }
    return this.cache.needsCheckpoints && job.contents.boundaries.includes(sequence.length);
  }

  /** An unreferenced timer: if nothing else holds the process open, it exits here. */
  async #rest(): Promise<void> {
    if (performance.now() - this.#lastRestAt < BACKGROUND_SLICE_MS || this.admission.isStale) return;
    const { promise, resolve } = defer();
    const timer = setTimeout(resolve, 2).unref();
    this.#wake = resolve;
    await promise;
    clearTimeout(timer);
    this.#lastRestAt = performance.now();
  }

  #failAll(error: unknown): void {
    for (const job of this.admission.all()) {
      job.fail(error);
      this.admission.withdraw(job);
    }
  }
}
