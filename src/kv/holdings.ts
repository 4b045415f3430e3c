import { KvchatError } from "../core/errors";
import type { Allocate, Checkpoint, Segment, Unread } from "../core/saved-kv";
import type { Prompt } from "../prompt/prompt";
import { cellsOf, positionAt } from "../prompt/spans";
import type { PrefixCache } from "./prefix-cache";
import { reachOf, stretchesOf } from "./ram-tier";

/** A checkpoint is tens of megabytes, so one that spares no more tokens than this is not taken. */
const WORTH_A_CHECKPOINT = 8;

/** Runs a task while nothing decodes. With `hasSequel`, the next step waits a moment for another such task. */
export type BetweenSteps = <T>(task: () => Promise<T>, hasSequel?: boolean) => Promise<T>;

/** What the cache holds of a prompt. A segment is only copied out if it is read, and by then it may be gone. */
export interface Holdings {
  length: number;
  /** One that begins there. */
  segmentAt(start: number): Unread<Segment>;
  checkpoints: readonly Unread<Checkpoint>[];
}

export function holdingsOf(cache: PrefixCache, betweenSteps: BetweenSteps, whole: Prompt): Promise<Holdings> {
  // Shifted cells are approximate, and must not pass for exact ones later.
  const prompt = whole.mayShift ? { ...whole, tokens: whole.tokens.subarray(0, whole.headLength) } : whole;
  const survey = async (): Promise<Holdings> => {
    const checkpoints = await checkpointsOf(cache, prompt);
    const length = cache.heldLength(prompt);
    // A segment that ends where the RAM tier's does needs no copy, and none may be only partly live.
    const stored = cache.ram.find(prompt, length).segments.filter(({ start, filled }) => filled > start);
    const ends = [...stored.map(({ start }) => start), cache.longestLive(prompt).length, length].sort((a, b) => a - b);
    const segmentAt = (start: number): Unread<Segment> => {
      const end = Math.min(cache.cells.segmentEnd(prompt, start), ends.find((at) => at > start) ?? length);
      const bytes = (cellsOf(prompt, end) - cellsOf(prompt, start)) * cache.memory.cellBytes;
      const read = (allocate: Allocate): Promise<Uint8Array> =>
        betweenSteps(() => copyOut(cache, prompt, start, end, allocate));
      return { start, tokens: prompt.tokens.subarray(start, end), bytes, read };
    };
    const unread = checkpoints.map(({ length, data }) => ({ length, bytes: data.length, read: async () => data }));
    return { length, segmentAt, checkpoints: unread.filter((checkpoint) => checkpoint.length <= length) };
  };
  return betweenSteps(() => cache.ram.overBudgetDuring(survey));
}

/** Those that a later prompt is likely to go on from. */
async function checkpointsOf(cache: PrefixCache, prompt: Prompt): Promise<Checkpoint[]> {
  if (!cache.memory.needsCheckpoints) return [];
  const length = cache.heldLength(prompt);
  if (length - (cache.ram.find(prompt, length).checkpoint?.length ?? 0) > WORTH_A_CHECKPOINT)
    await cache.checkpointLive(prompt);
  const lastBy = (at: number): Checkpoint | [] => cache.ram.find(prompt, Math.min(at, length)).checkpoint ?? [];
  return [...new Set([...prompt.boundaries, length].flatMap(lastBy))];
}

async function copyOut(
  cache: PrefixCache,
  prompt: Prompt,
  start: number,
  end: number,
  allocate: Allocate,
): Promise<Uint8Array> {
  const path = cache.ram.find(prompt, end);
  const last = path.segments.at(-1);
  if (last?.start === start && last.filled === end && path.length === end) return last.data;
  const live = cache.longestLive(prompt);
  if (live.sequence && live.length >= end) return cache.cells.saveSegment(live.sequence, start, end, allocate);
  if (reachOf(path, start) < end) throw new KvchatError("NOT_FOUND", "The KV state left the cache before it was saved");
  const excerpts = stretchesOf(path, start).map(({ segment, end }) => ({
    data: segment.data,
    from: positionAt(prompt, Math.max(start, segment.start)),
    to: positionAt(prompt, end),
  }));
  return cache.join(excerpts, allocate);
}
