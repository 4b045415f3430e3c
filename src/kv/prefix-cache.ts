import { isVoid } from "../core/claims";
import { hasCode } from "../core/errors";
import type { Segment } from "../core/saved-kv";
import type { Context } from "../llama/context";
import { type Prompt, reusableLength, type Scoped, shareableLength } from "../prompt/prompt";
import { positionAt, stretchEnd } from "../prompt/spans";
import { Cells, type Sequence, SPARE_SEQUENCES } from "./cells";
import type { Memory } from "./memory";
import type { LiveMatch } from "./plan";
import { type Plan, planReuse, planShift, type Shift } from "./plan";
import { RamTier, type StoredPath } from "./ram-tier";

/** The most tokens in a segment. The pool has this many spare cells, to stage one in. */
export const SEGMENT_TOKENS = 256;
/** A tail this short that no turn produced, such as an abandoned draft, is not worth keeping. */
const DISPOSABLE_TAIL = 16;
const NOTHING: Scoped = { tokens: new Int32Array(0), media: [], headLength: 0, scope: "" };

export type Lease = { sequence: Sequence; tier: "live" | "memory" | "none" };

type Match = Plan & { stored: StoredPath };

/**
 * Lends out sequences that already hold as much of a prompt as live cells and the RAM tier can give.
 *
 * - Whatever a sequence or segment holds is exact for its tokens, unless its scope allows shifting.
 * - A turn's tokens go to the RAM tier before their cells are reused.
 * - One call at a time, and none during a decode: the scheduler is the only caller that changes anything.
 */
export class PrefixCache {
  readonly ram: RamTier;
  readonly cells: Cells;
  readonly #sequences: Sequence[];
  #clock = 0;

  constructor(
    private readonly context: Context,
    readonly memory: Memory,
    memoryBytes: number,
  ) {
    this.ram = new RamTier(memoryBytes);
    this.cells = new Cells(context, memory);
    this.#sequences = Array.from({ length: context.info.sequences - SPARE_SEQUENCES }, (_, id) => {
      return { id, contents: NOTHING, length: 0, settled: 0, borrowed: false, lastUsed: 0 };
    });
  }

  get capacity(): number {
    return this.#sequences.length;
  }

  /** The cells that running jobs may fill. */
  get poolSize(): number {
    return this.memory.hasCells ? this.context.info.size - SEGMENT_TOKENS : Infinity;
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

  /** Undefined when every sequence is borrowed, or those that are leave too little room. */
  async borrow(wanted: Prompt, limit: number): Promise<Lease | undefined> {
    const [spare] = leastRecentFirst(this.#sequences.filter(({ borrowed }) => !borrowed));
    if (spare === undefined) return undefined;
    const match = this.#match(wanted, limit);
    this.ram.touch(match.stored);
    const shifted = wanted.mayShift ? await this.#shiftInto(wanted, limit, match) : undefined;
    const sequence = shifted ?? (await this.#take(wanted, match, spare));
    sequence.contents = wanted;
    sequence.borrowed = true;
    if (shifted) return { sequence, tier: "live" };
    try {
      await this.#load(sequence, match);
    } catch (error) {
      this.cells.cut(sequence, 0);
      const othersHoldTheRoom = this.#sequences.some((other) => other.borrowed && other !== sequence);
      if (hasCode(error, "CACHE_FULL") && othersHoldTheRoom) return void this.giveBack(sequence);
      // Stored state is only a cache: what cannot be restored is evaluated and stored again.
      const suspect = match.stored.segments.findLast(({ start }) => start <= match.liveLength);
      if (suspect && !hasCode(error, "CACHE_FULL")) this.ram.drop(suspect);
    }
    const tier = match.checkpoint || match.length > match.liveLength ? "memory" : "live";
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
      const common = shareableLength(sequence.contents, Math.min(sequence.length, limit), wanted);
      if (await this.#storeNext({ ...sequence, contents: wanted }, common, Infinity)) return true;
    }
    return false;
  }

  shortened(segment: Segment, end: number, position: number): Promise<Segment> {
    return this.#withRoom(() => this.cells.shortenSegment(segment, end, position));
  }

  /** Loads what the RAM tier has of a prompt into live cells, if a sequence is free. */
  async makeLive(wanted: Prompt): Promise<void> {
    const lease = await this.borrow(wanted, wanted.tokens.length);
    if (!lease) return;
    lease.sequence.settled = lease.sequence.length;
    this.giveBack(lease.sequence);
  }

  /** Frees the cells of the least recently used sequence that is not borrowed. False if there is none. */
  async makeRoom(): Promise<boolean> {
    const [victim] = leastRecentFirst(this.#sequences.filter(({ borrowed, length }) => !borrowed && length > 0));
    if (victim) await this.evict(victim);
    return victim !== undefined;
  }

  async evict(sequence: Sequence): Promise<void> {
    await this.store(sequence);
    this.cells.cut(sequence, 0);
  }

  /**
   * Drops whatever has a void claim, but for what `kept` has in common with it. A sequence that is lent out stays until the
   * next purge, and serves nobody else meanwhile. Returns when the first of the other claims expires.
   */
  async purge(kept?: Scoped): Promise<number> {
    for (const sequence of this.#sequences.filter(({ borrowed, contents }) => !borrowed && isVoid(contents.claim))) {
      const { common = 0, canResume } = kept ? this.#matchLive(sequence, kept, Infinity) : {};
      this.cells.cut(sequence, canResume ? common : 0);
      sequence.contents = kept && canResume ? kept : NOTHING;
    }
    const expiresAt = await this.ram.purge(this.shortened.bind(this), kept);
    const idle = this.#sequences.filter(({ borrowed }) => !borrowed);
    return Math.min(expiresAt, ...idle.map(({ contents }) => contents.claim?.expiresAt ?? Infinity));
  }

  /** Undoes a batch that was cut short. Layers that cannot rewind may be half written, so then all is lost. */
  rollBack(sequence: Sequence): void {
    this.cells.cut(sequence, this.memory.needsCheckpoints ? 0 : sequence.length);
  }

  #match(wanted: Scoped, limit: number): Match {
    const valid = this.#sequences.filter(({ contents }) => !isVoid(contents.claim));
    const live = valid.map((sequence) => this.#matchLive(sequence, wanted, limit));
    const found = this.ram.find(wanted, limit);
    const reusable = reusableLength(wanted, found.length);
    const stored = reusable === found.length ? found : this.ram.find(wanted, reusable);
    return { ...planReuse(this.memory, live, stored), stored };
  }

  #matchLive(sequence: Sequence, wanted: Scoped, limit: number): LiveMatch {
    const { id, contents, length, borrowed } = sequence;
    const common = reusableLength(wanted, shareableLength(contents, Math.min(length, limit), wanted));
    // Such a sequence can only be taken over whole.
    if (!this.memory.isDivisible && (borrowed || common < length)) return { sequence, common: 0, canResume: false };
    const rewinds = (): boolean =>
      this.memory.canRewind(positionAt(wanted, common), () => this.context.firstPosition(id));
    return { sequence, common, canResume: common > 0 && (common === length || rewinds()) };
  }

  /** A sequence that holds the plan's live part and nothing else: its source if that loses nothing, or `spare`. */
  async #take(wanted: Scoped, { source, liveLength, checkpoint }: Plan, spare: Sequence): Promise<Sequence> {
    const losesNothing =
      source?.borrowed === false &&
      source.settled <= liveLength &&
      source.length - liveLength <= DISPOSABLE_TAIL &&
      !this.#isAnothers(source, wanted);
    const sequence = losesNothing ? source : spare;
    if (!losesNothing) await this.store(sequence);
    if (sequence !== source) {
      this.cells.cut(sequence, 0);
      if (source) this.cells.share(source, sequence, liveLength);
    }
    if (checkpoint) this.cells.dropRecurrentState(sequence.id);
    sequence.contents = wanted;
    this.cells.cut(sequence, liveLength);
    return sequence;
  }

  /** A fork must not take over its original's sequence, or erasing the fork would leave the original cold. */
  #isAnothers({ contents: { conversation }, settled }: Sequence, wanted: Scoped): boolean {
    const areNamed = conversation !== undefined && wanted.conversation !== undefined;
    return this.memory.isDivisible && settled > 0 && areNamed && conversation !== wanted.conversation;
  }

  async #load(sequence: Sequence, { length, checkpoint, stored }: Match): Promise<void> {
    for (const [index, segment] of stored.segments.entries()) {
      const end = Math.min(stored.segments[index + 1]?.start ?? length, length);
      if (end > sequence.length) await this.#withRoom(() => this.cells.loadSegment(sequence, segment, end));
    }
    if (checkpoint) await this.#withRoom(() => this.cells.loadCheckpoint(sequence, checkpoint));
  }

  /** The next segment of the first `end` tokens, or the checkpoint if they are all of the sequence. */
  async #storeNext(sequence: Sequence, end: number, budget: number): Promise<boolean> {
    const { contents, length } = sequence;
    if (isVoid(contents.claim)) return false;
    const before = this.ram.find(contents, end);
    this.ram.touch(before);
    const start = before.length;
    const lacksCheckpoint = this.memory.needsCheckpoints && end === length && end > (before.checkpoint?.length ?? 0);
    if (before.segments.reduce((sum, { data }) => sum + data.byteLength, 0) >= budget) return false;
    try {
      if (start < end) {
        const headEnd = start < contents.headLength ? contents.headLength : end;
        const next = Math.min(start + SEGMENT_TOKENS, end, headEnd, stretchEnd(contents, start));
        this.ram.addSegment(contents, await this.cells.saveSegment(sequence, start, next));
        return this.ram.find(contents, end).length > start;
      }
      if (lacksCheckpoint) this.ram.addCheckpoint(contents, await this.cells.saveCheckpoint(sequence));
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
    if (!this.context.info.canShift || this.memory.needsCheckpoints || group.some(({ borrowed }) => borrowed))
      return undefined;
    let best: { sequence: Sequence; shift: Shift } | undefined;
    let longest = exact.length;
    for (const sequence of group) {
      const { contents, length } = sequence;
      const at = shareableLength(contents, length, wanted);
      const shift = planShift(contents.tokens.subarray(0, length), wanted.tokens.subarray(0, limit), at);
      const reach = shift ? reusableLength(wanted, at + shift.moved) : 0;
      if (!shift || at < Math.max(wanted.headLength, contents.headLength) || reach <= Math.max(at, longest)) continue;
      best = { sequence, shift: { ...shift, moved: reach - at } };
      longest = reach;
    }
    if (best === undefined) return undefined;
    const { sequence, shift } = best;
    // A position belongs to the cell, so the shift would move it for every sequence that shares it.
    for (const other of group) if (other !== sequence) await this.evict(other);
    this.cells.shift(sequence, shift);
    return sequence;
  }
}

/** Empty ones come before all others. */
function leastRecentFirst(sequences: readonly Sequence[]): Sequence[] {
  return sequences.toSorted((a, b) => (a.length && a.lastUsed) - (b.length && b.lastUsed));
}
