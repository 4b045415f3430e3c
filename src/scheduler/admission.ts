import { KvchatError } from "../core/errors";
import type { PrefixCache } from "../kv/prefix-cache";
import { reusableLength, shareableLength } from "../prompt/prompt";
import { cellsOf } from "../prompt/spans";
import { FairQueue } from "./fair-queue";
import { type Job, RunningJob } from "./job";
import { firstToPause, whoGivesWay } from "./room";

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

/** Decides which waiting jobs get a sequence, and takes it back when they end or must give way. */
export class Admission {
  /** By ticket. */
  active: RunningJob[] = [];
  readonly hits: HitCounts = { live: 0, memory: 0, none: 0 };
  readonly #foreground = new FairQueue<Job>((job) => job.owner);
  readonly #background = new FairQueue<Job>(() => undefined);
  /** Waiting jobs that have a ticket: those that were paused, and one that has yet to start. */
  #ticketed: Job[] = [];
  #tickets = 0;
  /** These found no sequence or too few cells, and that holds until a job leaves. */
  readonly #refused = new Set<Job>();
  /** Going on would only thrash, until one of these running jobs has left. */
  readonly #heldBack = new WeakMap<Job, readonly RunningJob[]>();

  constructor(private readonly cache: PrefixCache) {}

  get waiting(): number {
    return this.#foreground.size + this.#ticketed.length;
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
    job.ticket = Infinity;
    this.#queueOf(job).add(job);
  }

  withdraw(job: Job): void {
    this.#queueOf(job).remove(job);
    this.#refused.delete(job);
    this.#ticketed = this.#ticketed.filter((other) => other !== job);
  }

  all(): Job[] {
    return [...this.#running, ...this.#ticketed, ...this.#foreground, ...this.#background];
  }

  async update(): Promise<void> {
    this.releaseFinished();
    for (let next = this.#next(); next; next = this.#next()) {
      const { job, givingWay } = next;
      await this.#start(job, givingWay).catch((error) => {
        this.withdraw(job);
        job.fail(error);
      });
    }
  }

  releaseFinished(): void {
    for (const running of this.#leaving()) {
      this.#release(running);
      if (!running.job.ended) this.add(running.job);
    }
  }

  /** Frees cells after a batch found none: an idle sequence's first, then a running job's. */
  async makeRoom(): Promise<void> {
    if (await this.cache.makeRoom()) return;
    const paused = firstToPause(this.active);
    if (paused === undefined) throw new KvchatError("CACHE_FULL", "The KV pool cannot hold one conversation");
    await this.#pause(paused, { keepsTicket: true });
    // The count of cells can be too hopeful, as when equal prefixes were loaded apart.
    if (whoGivesWay(this.cache, this.#running, paused.job)) this.#heldBack.set(paused.job, this.active);
  }

  get #running(): Job[] {
    return this.active.map(({ job }) => job);
  }

  #leaving(): RunningJob[] {
    return this.active.filter(({ job }) => job.ended || (job.background && this.hasForeground));
  }

  #next(): { job: Job; givingWay: readonly Job[] } | undefined {
    if (!this.hasForeground) {
      const [job] = this.active.length === 0 ? this.#background : [];
      return job && { job, givingWay: [] };
    }
    const running = this.#running;
    let passedOver = 0;
    for (const job of [...this.#ticketed, ...this.#foreground]) {
      const awaited = this.#heldBack.get(job) ?? [];
      if (awaited.length > 0 && awaited.every((other) => this.active.includes(other))) continue;
      const givingWay = this.#refused.has(job) ? undefined : whoGivesWay(this.cache, running, job);
      if (givingWay === undefined) this.#keepWaiting(job);
      else if (!this.#gainsByWaiting(job)) return { job, givingWay };
      else if (++passedOver === MAX_PASSED_OVER) break;
    }
    return undefined;
  }

  /** Only one job at a time gets its ticket early, so that owners still take turns. */
  #keepWaiting(job: Job): void {
    this.#refused.add(job);
    if (job.ticket < Infinity || this.#ticketed.some(({ hasStarted }) => !hasStarted)) return;
    this.#foreground.remove(job);
    job.ticket = ++this.#tickets;
    this.#ticketed.push(job);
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
    const limit = Math.min(leader.promptLength, job.reusable);
    const common = reusableLength(job.contents, shareableLength(leader.contents, limit, job.contents));
    const checkpoint = leader.contents.boundaries.findLast((at) => at <= common) ?? 0;
    const reusable = this.cache.memory.needsCheckpoints ? checkpoint : common;
    return reusable > sequence.length ? reusable : 0;
  }

  async #start(job: Job, givingWay: readonly Job[]): Promise<void> {
    if (!job.output && this.cache.available(job.contents, job.length).liveLength === job.length) {
      this.withdraw(job);
      return job.end("done");
    }
    // An older job that gives way to another owner loses its ticket, or it would take its place straight back.
    for (const other of this.active.filter((running) => givingWay.includes(running.job)))
      await this.#pause(other, { keepsTicket: other.job.ticket > job.ticket });
    const held = this.cache.heldLength(job.known);
    const lease = await this.cache.borrow(job.contents, job.reusable);
    if (lease === undefined) return void this.#heldBack.set(job, this.active);
    this.withdraw(job);
    if (job.output && !job.hasStarted) this.hits[lease.tier]++;
    job.heldTokens ??= held;
    job.cachedTokens ??= cellsOf(job.contents, lease.sequence.length);
    job.ticket = Math.min(job.ticket, ++this.#tickets);
    this.active = [...this.active, new RunningJob(job, lease.sequence)].sort((a, b) => a.job.ticket - b.job.ticket);
    if (lease.sequence.length === job.length) job.end("done");
  }

  async #pause(running: RunningJob, { keepsTicket }: { keepsTicket: boolean }): Promise<void> {
    const { job, sequence } = running;
    const evaluated = sequence.length;
    await this.cache.evict(sequence);
    this.#release(running);
    if (job.ended) return;
    // If the RAM tier could not keep it, each such pause would cost its whole prompt again.
    const isLost = this.cache.available(job.contents, job.reusable).length < evaluated - WORTH_WAITING;
    if (isLost)
      this.#heldBack.set(
        job,
        this.active.filter((other) => other.job.owner === job.owner),
      );
    if (keepsTicket) this.#ticketed = [...this.#ticketed, job].sort((a, b) => a.ticket - b.ticket);
    else this.add(job);
  }

  #release(running: RunningJob): void {
    this.cache.giveBack(running.sequence);
    this.active = this.active.filter((other) => other !== running);
    this.#refused.clear();
  }

  #queueOf(job: Job): FairQueue<Job> {
    return job.background ? this.#background : this.#foreground;
  }
}
