import { KvchatError } from "../core/errors";
import type { PrefixCache } from "../kv/prefix-cache";
import { shareableLength } from "../prompt/prompt";
import { FairQueue } from "./fair-queue";
import type { Job } from "./job";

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
  active: Job[] = [];
  readonly hits: HitCounts = { live: 0, memory: 0, none: 0 };
  readonly #foreground = new FairQueue<Job>((job) => job.options.owner);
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
    return this.waiting > 0 || this.active.some((job) => !job.options.background);
  }

  get isEmpty(): boolean {
    return this.waiting + this.#background.size + this.active.length === 0;
  }

  /** Whether `update` has anything to do; most steps skip it. */
  get isStale(): boolean {
    const mustLeave = (job: Job): boolean => job.ended || (job.options.background && this.hasForeground);
    return this.waiting + this.#background.size > 0 || this.active.some(mustLeave);
  }

  add(job: Job): void {
    this.#queueOf(job).add(job);
  }

  withdraw(job: Job): void {
    this.#queueOf(job).remove(job);
    this.#preempted = this.#preempted.filter((other) => other !== job);
  }

  all(): Job[] {
    return [...this.active, ...this.#preempted, ...this.#foreground, ...this.#background];
  }

  async update(): Promise<void> {
    const yielding = this.hasForeground;
    for (const job of this.active) {
      if (!job.ended && !(yielding && job.options.background)) continue;
      this.#release(job);
      this.#crowded = false;
      if (!job.ended) this.add(job);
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
    const job = this.active.at(-1)!;
    if (this.active.length === 1) throw new KvchatError("CACHE_FULL", "The KV pool cannot hold one conversation");
    await this.cache.evict(job.sequence!);
    this.#release(job);
    if (job.ended) return;
    this.#preempted.unshift(job);
    this.#crowded = true;
  }

  #next(): Job | undefined {
    if (this.#preempted.length > 0) return this.#preempted[0];
    if (!this.hasForeground) return this.active.length === 0 ? [...this.#background][0] : undefined;
    let passedOver = 0;
    for (const job of this.#foreground) {
      if (!this.#shouldFollow(job)) return job;
      if (++passedOver === MAX_PASSED_OVER) break;
    }
    return undefined;
  }

  /** Whether a running job is about to evaluate tokens that this one needs too. */
  #shouldFollow(job: Job): boolean {
    return this.active.some((leader) => {
      if (leader.ended || leader.sequence!.length >= leader.promptLength) return false;
      const common = Math.min(shareableLength(leader.contents, leader.promptLength, job.contents), job.reusable);
      const coming = this.cache.needsCheckpoints
        ? (leader.contents.boundaries.findLast((at) => at <= common) ?? 0)
        : common;
      if (coming <= leader.sequence!.length) return false;
      const gain = coming - this.cache.available(job.contents, job.reusable).length;
      return (
        gain >= WORTH_WAITING ||
        (gain > 0 && job.contents.headLength >= WORTH_WAITING && coming - gain < job.contents.headLength)
      );
    });
  }

  async #start(job: Job): Promise<void> {
    if (!job.options.output && this.cache.available(job.contents, job.length).liveLength === job.length) {
      this.withdraw(job);
      return job.end("done");
    }
    const lease = await this.cache.borrow(job.contents, job.reusable);
    this.#crowded = lease === undefined;
    if (lease === undefined) return;
    this.withdraw(job);
    job.sequence = lease.sequence;
    if (job.options.output && job.cachedTokens === undefined) this.hits[lease.tier]++;
    job.cachedTokens ??= lease.sequence.length;
    this.active.push(job);
    if (job.pending === 0) job.end("done");
  }

  #release(job: Job): void {
    this.cache.giveBack(job.sequence!);
    job.sequence = undefined;
    this.active = this.active.filter((other) => other !== job);
  }

  #queueOf(job: Job): FairQueue<Job> {
    return job.options.background ? this.#background : this.#foreground;
  }
}
