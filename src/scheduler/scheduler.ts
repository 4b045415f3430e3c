import { KvchatError } from "../core/errors";
import { defer, onAbort } from "../core/lifetime";
import type { PrefixCache } from "../kv/prefix-cache";
import type { Context, Run } from "../llama/context";
import { Admission } from "./admission";
import type { Job, JobEnd } from "./job";
import { ALONE, Pacer, SHARED } from "./pacer";
import type { Speculator } from "./speculator";

/** How long background work runs before it gives the process a chance to exit. */
const BACKGROUND_SLICE_MS = 20;

/** Continuous batching: each step takes a token from every stream and a time-bounded chunk of prefill. */
export class Scheduler {
  readonly admission: Admission;
  readonly pacer: Pacer = new Pacer();
  readonly #errands: (() => Promise<void>)[] = [];
  #loop: Promise<void> | undefined;
  #inFlight: readonly Job[] = [];
  #lastRestAt = 0;
  #wake: (() => void) | undefined;

  constructor(
    private readonly context: Context,
    private readonly cache: PrefixCache,
    private readonly speculator: Speculator | undefined,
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

  /** Runs `task` between two steps, when it has the context to itself. */
  betweenSteps<T>(task: () => Promise<T> | T): Promise<T> {
    const { promise, resolve, reject } = defer<T>();
    this.#errands.push(() => Promise.resolve().then(task).then(resolve, reject));
    this.#wake?.();
    this.#loop ??= this.#runLoop();
    return promise;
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
    while (!admission.isEmpty || this.#errands.length > 0) {
      try {
        for (const errand of this.#errands.splice(0)) await errand();
        if (admission.isStale) await admission.update();
        const jobs = admission.active.filter((job) => !job.ended);
        if (jobs.length > 0) await this.#step(jobs);
        if (!admission.hasForeground && !admission.isEmpty) await this.#rest();
      } catch (error) {
        for (const { sequence } of admission.active) this.cache.clear(sequence!);
        this.#failAll(error);
      }
    }
    this.#loop = undefined;
  }

  async #step(candidates: readonly Job[]): Promise<void> {
    const startedAt = performance.now();
    const counts = this.#tokenCounts(candidates);
    const jobs = candidates.filter((job) => counts.get(job));
    const speculator = jobs.every((job) => job.pending === 1 && job.options.output) ? this.speculator : undefined;
    const runs: (Run & { guessed: number })[] = [];
    for (const job of jobs) {
      const { id, length } = job.sequence!;
      const end = length + counts.get(job)!;
      const guessed = speculator ? await speculator.guess(job, jobs.length) : 0;
      const sampler = end === job.length ? job.options.output?.sampler : undefined;
      runs.push({ sequence: id, tokens: job.contents.tokens.subarray(length, end + guessed), sampler, guessed });
    }
    // A job that ended while another's guesses were made has let go of its sampler.
    if (jobs.some((job) => job.ended)) return;

    this.#inFlight = jobs;
    const { status, sampled, confirmed } = await this.context.decode(runs).finally(() => {
      this.#inFlight = [];
    });
    if (status === "full") return this.admission.makeRoom();
    if (status === "interrupted") return jobs.forEach((job) => void this.cache.rollBack(job.sequence!));

    const elapsed = performance.now() - startedAt;
    if (speculator && jobs.length === 1) speculator.time(runs[0]!.guessed, elapsed);
    if (!speculator)
      this.pacer.record(
        [...counts.values()].reduce((a, b) => a + b),
        elapsed,
      );
    let row = 0;
    const reached = jobs.filter((job, index) => {
      const { guessed, sampler } = runs[index]!;
      speculator?.learn(job, guessed, confirmed[index]!, sampled[index]!);
      this.#advance(job, counts.get(job)!, { row, confirmed: confirmed[index]!, token: sampled[index]! });
      if (guessed > 0) this.context.remove(job.sequence!.id, job.sequence!.length);
      if (sampler) row += guessed + 1;
      return this.cache.needsCheckpoints && job.contents.boundaries.includes(job.sequence!.length);
    });
    for (const job of reached) await this.cache.store(job.sequence!);
  }

  #tokenCounts(jobs: readonly Job[]): Map<Job, number> {
    const streams = jobs.filter((job) => job.pending === 1);
    const prefills = jobs.filter((job) => job.pending > 1);
    const pace =
      streams.length === 0 && prefills.every((job) => job.options.output && !job.options.background) ? ALONE : SHARED;
    const wanted = prefills.map((job) => this.#nextStop(job) - job.sequence!.length);
    const shares = this.pacer.share(wanted, pace, this.context.info.batchSize - streams.length);
    return new Map([
      ...streams.map((job) => [job, 1] as const),
      ...prefills.map((job, i) => [job, shares[i]!] as const),
    ]);
  }

  #nextStop(job: Job): number {
    if (!this.cache.needsCheckpoints) return job.length;
    return job.contents.boundaries.find((at) => at > job.sequence!.length && at < job.length) ?? job.length;
  }

  #advance(
    job: Job,
    count: number,
    { row, confirmed, token }: { row: number; confirmed: number; token: number },
  ): void {
    const sequence = job.sequence!;
    job.evaluatedTokens += Math.max(0, Math.min(count, job.promptLength - sequence.length));
    sequence.length += count;
    for (let index = 0; index <= confirmed && !job.ended && job.pending === 0; index++) {
      const next = index < confirmed ? job.contents.tokens[job.length]! : token;
      if (!job.options.output) job.end("done");
      else if (next >= 0) job.accept(next, () => this.context.logits(row + index));
      else
        job.fail(new KvchatError("INVALID_ARGUMENT", "No token can follow: the grammar or biases rule out every one"));
      // A confirmed guess has been evaluated already.
      if (index < confirmed && !job.ended) sequence.length++;
    }
    if (job.options.output) sequence.settled = sequence.length;
  }

  /** An unreferenced timer: if nothing else holds the process open, it exits here. */
  async #rest(): Promise<void> {
    if (
      performance.now() - this.#lastRestAt < BACKGROUND_SLICE_MS ||
      this.admission.isStale ||
      this.#errands.length > 0
    )
      return;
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
