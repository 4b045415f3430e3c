import { hasCode } from "../core/errors";
import type { Segment } from "../core/saved-kv";
import type { Context } from "../llama/context";
import { type Prompt, type Scoped, shareableLength } from "../prompt/prompt";
import { Cells, SPARE_SEQUENCES } from "./memory";
import { type Memory, type Plan, planReuse } from "./plan";
import { SegmentTree, type StoredPath } from "./ram-tier";
import { planShift, type Shift } from "./shift";

/** The most tokens in a segment. The pool has this many spare cells, to stage one in. */
export const SEGMENT_TOKENS = 256;
/** A tail this short that no turn produced, such as an abandoned draft, is not worth keeping. */
const DISPOSABLE_TAIL = 16;
const NOTHING: Scoped = { tokens: new Int32Array(0), headLength: 0, scope: "" };

/** A sequence of the context. It holds the first `length` of `contents.tokens`. */
export interface Sequence {
  readonly id: number;
  contents: Scoped;
  length: number;
  /** How much of it came from turns, not from work done ahead. */
  settled: number;
  borrowed: boolean;
  lastUsed: number;
}

export interface Lease {
  sequence: Sequence;
  tier: "live" | "memory" | "none";
}

interface Match extends Plan {
  stored: StoredPath;
}

/**
 * Lends out sequences that already hold as much of a prompt as live cells and the RAM tier can give.
 *
 * - Whatever a sequence or segment holds is exact for its tokens, unless its scope allows shifting.
 * - A turn's tokens go to the RAM tier before their cells are reused.
 * - One call at a time, and none during a decode: the scheduler is the only caller that changes anything.
 */
export class PrefixCache {
  readonly ram: SegmentTree;
  readonly #sequences: Sequence[];
  readonly #cells: Cells;
  #clock = 0;

  constructor(
    private readonly context: Context,
    private readonly memory: Memory,
    memoryBytes: number,
  ) {
    this.ram = new SegmentTree(memoryBytes);
    this.#cells = new Cells(context);
    this.#sequences = Array.from({ length: context.info.sequences - SPARE_SEQUENCES }, (_, id) => {
      return { id, contents: NOTHING, length: 0, settled: 0, borrowed: false, lastUsed: 0 };
    });
  }

  /** Whether this memory can only be resumed from a checkpoint or from its end. */
  get needsCheckpoints(): boolean {
    return this.memory.kind !== "dense";
  }

  get capacity(): number {
    return this.#sequences.length;
  }

  get liveSequences(): number {
    return this.#sequences.filter(({ length }) => length > 0).length;
  }

  /** How many of the first `limit` tokens need no evaluation, and how many of those are live. */
  available(wanted: Scoped, limit: number): Pick<Plan, "length" | "liveLength"> {
    return this.#match(wanted, limit);
  }

  /** How many of the tokens are in either tier, checkpoints aside. It may be called during a decode. */
  heldLength(wanted: Scoped): number {
    const live = this.#sequences.map(({ contents, length }) => shareableLength(contents, length, wanted));
    return Math.max(this.ram.find(wanted, wanted.tokens.length).length, ...live);
  }

  /** Undefined when borrowed sequences leave too little room. At least one must be unborrowed. */
  async borrow(wanted: Prompt, limit: number): Promise<Lease | undefined> {
    const match = this.#match(wanted, limit);
    this.ram.touch(match.stored);
    const shifted = wanted.mayShift ? await this.#shiftInto(wanted, limit, match) : undefined;
    const sequence = shifted ?? (await this.#take(match));
    sequence.contents = wanted;
    sequence.settled = Math.min(sequence.settled, sequence.length);
    sequence.borrowed = true;
    if (shifted) return { sequence, tier: "live" };
    try {
      await this.#load(sequence, match);
    } catch (error) {
      this.clear(sequence);
      const othersHoldTheRoom = this.#sequences.some((other) => other.borrowed && other !== sequence);
      if (hasCode(error, "CACHE_FULL") && othersHoldTheRoom) return void this.giveBack(sequence);
      // Stored state is only a cache: what cannot be restored is evaluated and stored again.
      const suspect = match.stored.segments.findLast(({ start }) => start <= match.liveLength);
      if (suspect && !hasCode(error, "CACHE_FULL")) this.ram.drop(suspect);
    }
    const tier = match.fromCheckpoint || match.length > match.liveLength ? "memory" : "live";
    return { sequence, tier: sequence.length === 0 ? "none" : tier };
  }

  giveBack(sequence: Sequence): void {
    sequence.borrowed = false;
    sequence.lastUsed = ++this.#clock;
  }

  /** Copies to the RAM tier what it lacks of the sequence, as far as its budget goes. */
  async store(sequence: Sequence): Promise<void> {
    while (await this.#storeNext(sequence, sequence.length, this.ram.budget));
  }

  /** Copies one more part of the first `limit` tokens from live cells. False when there is none. */
  async storeNextOf(wanted: Scoped, limit: number): Promise<boolean> {
    for (const sequence of this.#sequences) {
      const common = Math.min(shareableLength(sequence.contents, sequence.length, wanted), limit);
      if (await this.#storeNext({ ...sequence, contents: wanted }, common, Infinity)) return true;
    }
    return false;
  }

  shortened(segment: Segment, end: number): Promise<Segment> {
    return this.#withRoom(() => this.#cells.shortenSegment(segment, end));
  }

  /** Loads what the RAM tier has of a prompt into live cells, if a sequence is free. */
  async makeLive(wanted: Prompt): Promise<void> {
    const lease =
      this.#sequences.some(({ borrowed }) => !borrowed) && (await this.borrow(wanted, wanted.tokens.length));
    if (!lease) return;
    lease.sequence.settled = lease.sequence.length;
    this.giveBack(lease.sequence);
  }

  /** Frees the cells of the least recently used sequence that is not borrowed. False if there is none. */
  async makeRoom(): Promise<boolean> {
    const victim = leastRecent(this.#sequences.filter(({ borrowed, length }) => !borrowed && length > 0));
    if (victim) await this.evict(victim);
    return victim !== undefined;
  }

  async evict(sequence: Sequence): Promise<void> {
    await this.store(sequence);
    this.clear(sequence);
  }

  clear(sequence: Sequence): void {
    this.context.remove(sequence.id);
    sequence.length = sequence.settled = 0;
  }

  /** Undoes a batch that was cut short. A recurrent state may be half written, and is lost. */
  rollBack(sequence: Sequence): void {
    if (this.needsCheckpoints) this.clear(sequence);
    else this.context.remove(sequence.id, sequence.length);
  }

  #match(wanted: Scoped, limit: number): Match {
    const live = this.#sequences.map(({ id, contents, length }) => {
      const common = Math.min(shareableLength(contents, length, wanted), limit);
      const slides = this.memory.kind === "sliding" && common > 0;
      return { common, length, firstPosition: slides ? this.context.firstPosition(id) : 0 };
    });
    const stored = this.ram.find(wanted, limit);
    const checkpoint = stored.checkpoint?.position ?? 0;
    return { ...planReuse(this.memory, live, { length: stored.length, checkpoint }), stored };
  }

  /** A sequence that holds the plan's live part and nothing else. */
  async #take({ source: sourceIndex, liveLength, fromCheckpoint }: Plan): Promise<Sequence> {
    const source = this.#sequences[sourceIndex];
    const free = this.#sequences.filter(({ borrowed }) => !borrowed);
    const losesNothing =
      source?.borrowed === false && source.settled <= liveLength && source.length - liveLength <= DISPOSABLE_TAIL;
    const sequence = losesNothing ? source : (free.find(({ length }) => length === 0) ?? leastRecent(free)!);
    if (!losesNothing) await this.store(sequence);
    if (sequence !== source) {
      this.clear(sequence);
      if (source) this.context.copy(source.id, sequence.id, 0, liveLength);
    }
    if (fromCheckpoint) this.#cells.dropRecurrentState(sequence.id);
    this.context.remove(sequence.id, liveLength);
    sequence.length = liveLength;
    return sequence;
  }

  async #load(sequence: Sequence, { length, fromCheckpoint, stored }: Match): Promise<void> {
    for (const [index, segment] of stored.segments.entries()) {
      const end = Math.min(stored.segments[index + 1]?.start ?? length, length);
      if (end <= sequence.length) continue;
      await this.#withRoom(() => this.#cells.loadSegment(sequence.id, segment, sequence.length, end));
      sequence.length = end;
    }
    if (fromCheckpoint) await this.#withRoom(() => this.#cells.loadCheckpoint(sequence.id, stored.checkpoint!));
  }

  /** The next segment of the first `end` tokens, or the checkpoint if they are all of the sequence. */
  async #storeNext({ id, contents, length }: Sequence, end: number, budget: number): Promise<boolean> {
    const before = this.ram.find(contents, end);
    this.ram.touch(before);
    const start = before.length;
    const lacksCheckpoint = this.needsCheckpoints && end === length && end > (before.checkpoint?.position ?? 0);
    if (before.segments.reduce((sum, { state }) => sum + state.byteLength, 0) >= budget) return false;
    try {
      if (start < end) {
        const next = Math.min(start + SEGMENT_TOKENS, end, start < contents.headLength ? contents.headLength : end);
        this.ram.addSegment(contents, await this.#cells.saveSegment(id, contents.tokens, start, next));
        return this.ram.find(contents, end).length > start;
      }
      if (lacksCheckpoint) this.ram.addCheckpoint(contents, await this.#cells.saveCheckpoint(id, length));
    } catch {
      // No memory for the copy, or a shift not yet applied: the tokens are evaluated again when needed.
    }
    return false;
  }

  async #withRoom<T>(load: () => Promise<T>): Promise<T> {
    for (;;) {
      try {
        return await load();
      } catch (error) {
        if (!hasCode(error, "CACHE_FULL") || !(await this.makeRoom())) throw error;
      }
    }
  }

  /** Cuts the dropped turns out of a live sequence of the same scope, if that beats the exact plan. */
  async #shiftInto(wanted: Prompt, limit: number, exact: Plan): Promise<Sequence | undefined> {
    const group = this.#sequences.filter(({ contents, length }) => length > 0 && contents.scope === wanted.scope);
    if (!this.context.info.canShift || this.needsCheckpoints || group.some(({ borrowed }) => borrowed))
      return undefined;
    let best: { sequence: Sequence; shift: Shift } | undefined;
    let longest = exact.length;
    for (const sequence of group) {
      const { contents, length } = sequence;
      const at = shareableLength(contents, length, wanted);
      const shift = planShift(contents.tokens.subarray(0, length), wanted.tokens.subarray(0, limit), at);
      if (!shift || at < Math.max(wanted.headLength, contents.headLength) || at + shift.moved <= longest) continue;
      best = { sequence, shift };
      longest = at + shift.moved;
    }
    if (best === undefined) return undefined;
    const { sequence, shift } = best;
    // A position belongs to the cell, so the shift would move it for every sequence that shares it.
    for (const other of group) if (other !== sequence) await this.evict(other);
    const from = shift.at + shift.dropped;
    this.context.remove(sequence.id, from + shift.moved);
    this.context.remove(sequence.id, shift.at, from);
    this.context.shift(sequence.id, -shift.dropped, from);
    sequence.length = longest;
    return sequence;
  }
}

function leastRecent(sequences: readonly Sequence[]): Sequence | undefined {
  return sequences.toSorted((a, b) => a.lastUsed - b.lastUsed)[0];
}
