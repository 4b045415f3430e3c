import { isVoid } from "../core/claims";
import { hasCode } from "../core/errors";
import type { Allocate } from "../core/saved-kv";
import type { Context } from "../llama/context";
import { type Prompt, reusableLength, type Scoped, shareableLength } from "../prompt/prompt";
import { cellsOf, positionAt } from "../prompt/spans";
import { Cells, type Excerpt, type Sequence, SPARE_SEQUENCES } from "./cells";
import { Keeper } from "./keeper";
import { MAX_SEGMENT_TOKENS, type Memory } from "./memory";
import { type LiveMatch, type Plan, planReuse, planShift, type Shift } from "./plan";
import { RamTier, reachOf, type StoredPath, stretchesOf } from "./ram-tier";

/** A tail this short that no turn produced, such as an abandoned draft, is not worth keeping. */
const DISPOSABLE_TAIL = 16;
const NOTHING: Scoped = { tokens: new Int32Array(0), media: [], headLength: 0, scope: "" };

export type Lease = { sequence: Sequence; tier: "live" | "memory" | "none" };

type Holder = { sequence?: Sequence; length: number };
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
  readonly keeper: Keeper;
  readonly #sequences: Sequence[];
  #clock = 0;

  constructor(
    private readonly context: Context,
    readonly memory: Memory,
    memoryBytes: number,
  ) {
    this.ram = new RamTier(memoryBytes);
    this.cells = new Cells(context, memory);
    this.keeper = new Keeper(this.ram, this.cells, memory);
    this.#sequences = Array.from({ length: context.info.sequences - SPARE_SEQUENCES }, (_, id) => {
      return { id, contents: NOTHING, length: 0, settled: 0, awaitsCheckpoint: false, borrowed: false, lastUsed: 0 };
    });
  }

  get capacity(): number {
    return this.#sequences.length;
  }

  /** The cells that running jobs may fill. */
  get poolSize(): number {
    return this.memory.cellBytes > 0 ? this.context.info.size - MAX_SEGMENT_TOKENS : Infinity;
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
    return reachOf(this.ram.find(wanted, wanted.tokens.length), this.longestLive(wanted).length);
  }

  /** The sequence that has the cells of most of the tokens. */
  longestLive(wanted: Scoped): Holder {
    const all = this.#valid.map((sequence) => ({
      sequence,
      length: shareableLength(sequence.contents, sequence.length, wanted),
    }));
    return all.reduce<Holder>((a, b) => (b.length > a.length ? b : a), { length: 0 });
  }

  /** Undefined when every sequence is borrowed, or those that are leave too little room. */
  async borrow(wanted: Prompt, limit: number): Promise<Lease | undefined> {
    const spare = this.#spare;
    if (spare === undefined) return undefined;
    const match = this.#match(wanted, limit);
    this.ram.touch(match.stored);
    const shifted = wanted.mayShift ? await this.#shiftInto(wanted, limit, match) : undefined;
    const sequence = shifted ?? (await this.#take(wanted, match, spare, match.checkpoint !== undefined));
    sequence.contents = wanted;
    sequence.borrowed = true;
    if (shifted) return { sequence, tier: "live" };
    if (!(await this.#load(sequence, match))) return void this.giveBack(sequence);
    // Not before loading: a virtual machine can take longer to find huge pages than it takes to fill small ones.
    const others = this.#sequences.reduce((sum, other) => sum + other.length, -sequence.length);
    this.context.expect(others + cellsOf(wanted, limit));
    const tier = match.checkpoint || match.length > match.liveLength ? "memory" : "live";
    return { sequence, tier: sequence.length === 0 ? "none" : tier };
  }

  /** Puts all the cells that the cache has of a prompt in an idle sequence, for `extend`. Undefined if there is none. */
  async gather(wanted: Prompt): Promise<Sequence | undefined> {
    const spare = this.#spare;
    if (spare === undefined) return undefined;
    const { sequence: source, length: liveLength } = this.longestLive(wanted);
    const length = this.heldLength(wanted);
    const match = { source, liveLength, length, stored: this.ram.find(wanted, length) };
    const sequence = await this.#take(wanted, match, spare, true);
    await this.#holding(sequence, () => this.#load(sequence, match));
    return sequence;
  }

  /** Adds a segment's cells to an idle sequence, up to `end`. */
  extend(sequence: Sequence, data: Uint8Array, end: number): Promise<void> {
    return this.#holding(sequence, () => this.#withRoom(() => this.cells.loadSegment(sequence, data, end)));
  }

  giveBack(sequence: Sequence): void {
    sequence.borrowed = false;
    sequence.lastUsed = ++this.#clock;
  }

  /** Takes a checkpoint of each sequence that holds nothing but the start of this prompt. */
  async checkpointLive(wanted: Scoped): Promise<void> {
    for (const sequence of this.#valid)
      if (shareableLength(sequence.contents, sequence.length, wanted) === sequence.length)
        await this.keeper.checkpoint(sequence, wanted);
  }

  /** See `Cells.joinSegments`. */
  join(excerpts: readonly Excerpt[], allocate?: Allocate): Promise<Uint8Array> {
    return this.#withRoom(() => this.cells.joinSegments(excerpts, allocate));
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
    await this.keeper.store(sequence);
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
    const expiresAt = await this.ram.purge((data, to) => this.join([{ data, from: 0, to }]), kept);
    const idle = this.#sequences.filter(({ borrowed }) => !borrowed);
    return Math.min(expiresAt, ...idle.map(({ contents }) => contents.claim?.expiresAt ?? Infinity));
  }

  /** Undoes a batch that was cut short. Layers that cannot rewind may be half written, so then all is lost. */
  rollBack(sequence: Sequence): void {
    this.cells.cut(sequence, this.memory.needsCheckpoints ? 0 : sequence.length);
  }

  get #valid(): Sequence[] {
    return this.#sequences.filter(({ contents }) => !isVoid(contents.claim));
  }

  get #spare(): Sequence | undefined {
    return leastRecentFirst(this.#sequences.filter(({ borrowed }) => !borrowed))[0];
  }

  #match(wanted: Scoped, limit: number): Match {
    const live = this.#valid.map((sequence) => this.#matchLive(sequence, wanted, limit));
    const found = this.ram.find(wanted, limit);
    const reach = reachOf(found, Math.max(0, ...live.map(({ common }) => common)));
    const reusable = reusableLength(wanted, reach);
    const stored = reusable >= found.length ? found : this.ram.find(wanted, reusable);
    return { ...planReuse(this.memory, live, stored), stored };
  }

  #matchLive(sequence: Sequence, wanted: Scoped, limit: number): LiveMatch {
    const { id, contents, length, borrowed } = sequence;
    const common = reusableLength(wanted, shareableLength(contents, Math.min(length, limit), wanted));
    // Such a sequence can only be taken over whole.
    if (!this.memory.isDivisible && (borrowed || common < length)) return { sequence, common: 0, canResume: false };
    const rewinds = (): boolean =>
      this.memory.canRewind(positionAt(wanted, common), () => this.context.firstPosition(id));
    return {
      sequence,
      common,
      canResume: common > 0 && !sequence.awaitsCheckpoint && (common === length || rewinds()),
    };
  }

  /**
   * A sequence that holds the plan's live part and nothing else: its source if that loses nothing, or `spare`.
   * It `isUnfinished` if a checkpoint is to follow.
   */
  async #take(wanted: Scoped, { source, liveLength }: Plan, spare: Sequence, isUnfinished: boolean): Promise<Sequence> {
    const losesNothing =
      source?.borrowed === false &&
      source.settled <= liveLength &&
      source.length - liveLength <= DISPOSABLE_TAIL &&
      !this.#isAnothers(source, wanted);
    const sequence = losesNothing ? source : spare;
    if (!losesNothing) await this.keeper.store(sequence);
    if (sequence !== source) {
      this.cells.cut(sequence, 0);
      if (source) this.cells.share(source, sequence, liveLength);
    }
    if (isUnfinished) this.cells.awaitCheckpoint(sequence);
    sequence.contents = wanted;
    this.cells.cut(sequence, liveLength);
    return sequence;
  }

  /** A fork must not take over its original's sequence, or erasing the fork would leave the original cold. */
  #isAnothers({ contents: { conversation }, settled }: Sequence, wanted: Scoped): boolean {
    const areNamed = conversation !== undefined && wanted.conversation !== undefined;
    return this.memory.isDivisible && settled > 0 && areNamed && conversation !== wanted.conversation;
  }

  /**
   * Adds the rest of a match to a borrowed sequence. If that fails, the sequence is left empty.
   * False means that running jobs have the room, so it is worth waiting.
   */
  async #load(sequence: Sequence, { length, liveLength, checkpoint, stored }: Match): Promise<boolean> {
    try {
      for (const { segment, end } of stretchesOf(stored, liveLength)) {
        const to = Math.min(end, length);
        if (to > sequence.length) await this.#withRoom(() => this.cells.loadSegment(sequence, segment.data, to));
      }
      if (checkpoint) await this.#withRoom(() => this.cells.loadCheckpoint(sequence, checkpoint));
    } catch (error) {
      this.cells.cut(sequence, 0);
      if (hasCode(error, "CACHE_FULL")) return !this.#sequences.some((other) => other.borrowed && other !== sequence);
      // Stored state is only a cache: what cannot be restored is evaluated and stored again.
      const suspect = stored.segments.findLast(({ start }) => start <= liveLength);
      if (suspect) this.ram.drop(suspect);
    }
    return true;
  }

  /** Keeps an idle sequence from being evicted to make room for its own cells. */
  async #holding<T>(sequence: Sequence, work: () => Promise<T>): Promise<T> {
    sequence.borrowed = true;
    try {
      return await work();
    } finally {
      sequence.settled = sequence.length;
      this.giveBack(sequence);
    }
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
