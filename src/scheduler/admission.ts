import { KvchatError } from "../core/errors";
import type { PrefixCache } from "../kv/prefix-cache";
import { shareableLength } from "../prompt/prompt";
import { cellsOf } from "../prompt/spans";
import { FairQueue } from "./fair-queue";
import { type Job, RunningJob } from "./job";

/** Sharing fewer tokens than this is not worth waiting a batch for. */
const WORTH_WAITING = 16;
/** Jobs that wait for another's prefix are passed over, but only this many a step. */
const MAX_PASSED_OVER = 16;

export interface HitCounts {
  /** Requests that resumed from live cells, from the RAM tier, or from nothing. */
  live: number;
  memory: number;
  none: number;
}

/** Decides which waiting jobs get a sequence, and takes it back when they end or must yield. */
export class Admission {
  active: RunningJob[] = [];
  readonly hits: HitCounts = { live: 0, memory: 0, none: 0 };
  readonly #foreground = new FairQueue<Job>((job) => job.owner);
  readonly #background = new FairQueue<Job>(() => undefined);
  /** Jobs that lost their cells go on before any new one starts. */
  #preempted: Job[] = [];
  /** The pool is full, so admitting before a job ends would only thrash. */
  #crowded = false;

  constructor(private readonly cache: PrefixCache) {}

  get waiting(): number {
    return this.#foreground.size + this.#preempted.length;
  }

  get hasForeground(): boolean {
    return this.waiting > 0 || this.active.some(({ job }) => !job.background);
  }

  get isEmpty(): boolean {
    return this.waiting + this.#background.size + this.active.length === 0;
  }

  /** Whether `update` has anything to do; most steps skip it. */
  get isStale(): boolean {
    return this.waiting + this.#background.size > 0 || this.#leaving().length > 0;
  }

  add(job: Job): void {
    this.#queueOf(job).add(job);
  }

  withdraw(job: Job): void {
    this.#queueOf(job).remove(job);
    this.#preempted = this.#preempted.filter((other) => other !== job);
  }

  all(): Job[] {
    return [...this.active.map(({ job }) => job), ...this.#preempted, ...this.#foreground, ...this.#background];
  }

  async update(): Promise<void> {
    for (const running of this.#leaving()) {
      this.#release(running);
      this.#crowded = false;
      if (!running.job.ended) this.add(running.job);
    }
    while (!this.#crowded && this.active.length < this.cache.capacity) {
      const job = this.#next();
      if (job === undefined) return;
      await this.#start(job);
    }
  }

  /** Frees cells after a batch found none: an idle sequence's first, then the newest job's. */
  async makeRoom(): Promise<void> {
    if (await this.cache.makeRoom()) return;
    const newest = this.active.slice(1).at(-1);
    if (newest === undefined) throw new KvchatError("CACHE_FULL", "The KV pool cannot hold one conversation");
    await this.cache.evict(newest.sequence);
    this.#release(newest);
    if (newest.job.ended) return;
    this.#preempted.unshift(newest.job);
    this.#crowded = true;
  }

  #leaving(): RunningJob[] {
    return this.active.filter(({ job }) => job.ended || (job.background && this.hasForeground));
  }

  #next(): Job | undefined {
    if (this.#preempted.length > 0) return this.#preempted[0];
    if (!this.hasForeground) return this.active.length === 0 ? [...this.#background][0] : undefined;
    let passedOver = 0;
    for (const job of this.#foreground) {
      if (!this.#gainsByWaiting(job)) return job;
      if (++passedOver === MAX_PASSED_OVER) break;
    }
    return undefined;
  }

  #gainsByWaiting(job: Job): boolean {
    const coming = Math.max(0, ...this.active.map((leader) => this.#prefixComing(leader, job)));
    if (coming === 0) return false;
    const held = this.cache.available(job.contents, job.reusable).length;
    // Even the last few tokens of a long head are worth it, so that all jobs share one copy of its cells.
    const lacksHead = held < job.contents.headLength && job.contents.headLength >= WORTH_WAITING;
    return coming - held >= (lacksHead ? 1 : WORTH_WAITING);
  }

  /** How much of `job`'s prompt can be reused once `leader` has evaluated its own; 0 if that adds nothing. */
  #prefixComing({ job: leader, sequence }: RunningJob, job: Job): number {
    if (leader.ended || sequence.length >= leader.promptLength) return 0;
    const common = shareableLength(leader.contents, Math.min(leader.promptLength, job.reusable), job.contents);
    const checkpoint = leader.contents.boundaries.findLast((at) => at <= common) ?? 0;
    const reusable = this.cache.memory.needsCheckpoints ? checkpoint : common;
    return reusable > sequence.length ? reusable : 0;
  }

  async #start(job: Job): Promise<void> {
    if (!job.output && this.cache.available(job.contents, job.length).liveLength === job.length) {
      this.withdraw(job);
      return job.end("done");
    }
    const lease = await this.cache.borrow(job.contents, job.reusable);
    this.#crowded = lease === undefined;
    if (lease === undefined) return;
    this.withdraw(job);
    if (job.output && job.cachedTokens === undefined) this.hits[lease.tier]++;
    job.cachedTokens ??= cellsOf(job.contents, lease.sequence.length);
    this.active.push(new RunningJob(job, lease.sequence));
    if (lease.sequence.length === job.length) job.end("done");
  }

  #release(running: RunningJob): void {
    this.cache.giveBack(running.sequence);
    this.active = this.active.filter((other) => other !== running);
  }

  #queueOf(job: Job): FairQueue<Job> {
    return job.background ? this.#background : this.#foreground;
  }
}
