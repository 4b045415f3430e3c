import type { PrefixCache } from "../kv/prefix-cache";
import { shareableLength } from "../prompt/prompt";
import { cellsOf } from "../prompt/spans";
import type { Job, RunningJob } from "./job";

/** A job that would fill the pool within this many tokens is not worth starting. */
const GROWTH_TOKENS = 64;

/**
 * The running jobs that must pause so that `job` has a sequence and cells; undefined if it has to wait instead.
 *
 * - A job with a later ticket gives way, unless its owner has no more jobs running than `job`'s owner has. So small jobs
 *   may pass a large one without delaying it.
 * - An owner with at least two more running jobs than `job`'s owner gives one up.
 */
export function whoGivesWay(cache: PrefixCache, running: readonly Job[], job: Job): Job[] | undefined {
  let staying = running;
  while (staying.length >= cache.capacity || !fitTogether(cache, [...staying, job])) {
    const countOf = countByOwner(staying);
    const surplusOf = (other: Job): number => countOf(other) - countOf(job);
    const later = staying.filter(({ ticket }) => ticket > job.ticket);
    const leaving =
      later.findLast((other) => other.owner === job.owner || surplusOf(other) > 0) ??
      staying.findLast((other) => surplusOf(other) >= 2);
    if (leaving === undefined) return undefined;
    staying = staying.filter((other) => other !== leaving);
  }
  return running.filter((other) => !staying.includes(other));
}

/** When the pool is full: the newest job of the owner with the most. The oldest of all always goes on. */
export function firstToPause(active: readonly RunningJob[]): RunningJob | undefined {
  const countOf = countByOwner(active.map(({ job }) => job));
  return active
    .slice(1)
    .sort((a, b) => countOf(a.job) - countOf(b.job))
    .at(-1);
}

/** Returns a function that gives how many of `jobs` have a job's owner. */
function countByOwner(jobs: readonly Job[]): (job: Job) => number {
  const counts = new Map<string | undefined, number>();
  for (const { owner } of jobs) counts.set(owner, (counts.get(owner) ?? 0) + 1);
  return ({ owner }) => counts.get(owner) ?? 0;
}

function fitTogether({ poolSize, memory }: PrefixCache, jobs: readonly Job[]): boolean {
  const cells = ({ contents, length }: Job): number =>
    cellsOf(contents, Math.min(contents.tokens.length, length + GROWTH_TOKENS));
  let total = jobs.reduce((sum, job) => sum + cells(job), 0);
  if (jobs.length === 1 || total <= poolSize) return true;
  if (!memory.isDivisible) return false;
  for (const [index, { contents, length }] of jobs.entries()) {
    const common = jobs.slice(0, index).map((other) => shareableLength(other.known, length, contents));
    total -= cellsOf(contents, Math.max(0, ...common));
  }
  return total <= poolSize;
}
