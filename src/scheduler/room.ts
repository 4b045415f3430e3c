import type { PrefixCache } from "../kv/prefix-cache";
import { shareableLength } from "../prompt/prompt";
import { cellsOf } from "../prompt/spans";
import type { Job } from "./job";

/** A job that would fill the pool within this many tokens is not worth starting. */
const GROWTH_TOKENS = 64;

/**
 * The running jobs that must pause so that `job` has a sequence and cells; undefined if it has to wait instead.
 *
 * - A job that started while `job` was waiting its turn gives way. So small jobs may pass a large one, and never delay it.
 * - An owner with at least two more running jobs than `job`'s owner gives one up.
 */
export function whoGivesWay(cache: PrefixCache, running: readonly Job[], job: Job): Job[] | undefined {
  let staying = running;
  while (staying.length >= cache.capacity || !fitTogether(cache, [...staying, job])) {
    const counts = new Map<string | undefined, number>();
    for (const { owner } of staying) counts.set(owner, (counts.get(owner) ?? 0) + 1);
    const lead = ({ owner }: Job): number => (counts.get(owner) ?? 0) - (counts.get(job.owner) ?? 0);
    const hasPassed = (other: Job): boolean =>
      other.ticket > job.ticket && (other.owner === job.owner || lead(other) > 0);
    const leaving = staying.findLast(hasPassed) ?? staying.findLast((other) => lead(other) >= 2);
    if (leaving === undefined) return undefined;
    staying = staying.filter((other) => other !== leaving);
  }
  return running.filter((other) => !staying.includes(other));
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
