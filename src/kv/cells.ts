import { KvchatError } from "../core/errors";
import type { Allocate, Checkpoint } from "../core/saved-kv";
import type { Context } from "../llama/context";
import type { Scoped } from "../prompt/prompt";
import { positionAt, stretchEnd } from "../prompt/spans";
import type { Memory } from "./memory";
import type { Shift } from "./plan";

/** Two sequences that follow those of conversations: one to stage segments in, and one that is left empty. */
export const SPARE_SEQUENCES = 2;

/** A sequence of the context. It holds the first `length` of `contents.tokens`. */
export interface Sequence {
  readonly id: number;
  contents: Scoped;
  length: number;
  /** How much of it came from turns, not from work done ahead. */
  settled: number;
  /** It has cells but not the layers that cannot rewind, so the model cannot go on from it yet. */
  awaitsCheckpoint: boolean;
  borrowed: boolean;
  lastUsed: number;
}

/** The part of a segment's data from one position up to another. */
export type Excerpt = { data: Uint8Array; from: number; to: number };

/**
 * Cuts, shares, saves and loads the cells of sequences, turning the cache's lengths into llama.cpp's positions.
 * llama.cpp saves and loads only whole sequences, so a range passes through a staging one that shares its cells.
 */
export class Cells {
  readonly #staging: number;
  readonly #empty: number;
  /** Since the last `trim`. Some may be in use again. */
  freedCells = 0;

  constructor(
    private readonly context: Context,
    private readonly memory: Memory,
  ) {
    this.#staging = context.info.sequences - 1;
    this.#empty = context.info.sequences - 2;
  }

  /** Removes what the sequence holds past `length`. */
  cut(sequence: Sequence, length: number): void {
    if (!this.context.remove(sequence.id, positionAt(sequence.contents, length)))
      throw new KvchatError("NATIVE_FAILURE", "The model's recurrent layers could not go back to an earlier token");
    this.freedCells += Math.max(0, sequence.length - length);
    sequence.length = length;
    sequence.settled = Math.min(sequence.settled, length);
    sequence.awaitsCheckpoint &&= length > 0;
  }

  /** Removes the wrong guesses past the sequence's length. If that fails, all its tokens are evaluated again. */
  dropGuesses(sequence: Sequence): void {
    if (!this.context.remove(sequence.id, positionAt(sequence.contents, sequence.length))) this.cut(sequence, 0);
  }

  share(source: Sequence, target: Sequence, length: number): void {
    this.context.copy(source.id, target.id, 0, positionAt(source.contents, length));
  }

  /** Removes a sequence's recurrent state, if any, after which its cells can be cut anywhere. */
  awaitCheckpoint(sequence: Sequence): void {
    this.context.copy(this.#empty, sequence.id);
    sequence.awaitsCheckpoint = this.memory.needsCheckpoints;
  }

  shift(sequence: Sequence, { at, dropped, moved }: Shift): void {
    const position = (length: number): number => positionAt(sequence.contents, length);
    const [gap, from] = [position(at), position(at + dropped)];
    this.context.remove(sequence.id, position(at + dropped + moved));
    this.context.remove(sequence.id, gap, from);
    this.context.shift(sequence.id, gap - from, from);
    sequence.length = at + moved;
    sequence.settled = Math.min(sequence.settled, sequence.length);
  }

  /** Where a segment that begins at `start` ends, at the latest. */
  segmentEnd(prompt: Scoped, start: number): number {
    const headEnd = start < prompt.headLength ? prompt.headLength : Infinity;
    return Math.min(start + this.memory.segmentTokens, headEnd, stretchEnd(prompt, start));
  }

  async saveSegment({ id, contents }: Sequence, start: number, end: number, allocate?: Allocate): Promise<Uint8Array> {
    if (!this.memory.isDivisible) return new Uint8Array();
    this.context.copy(id, this.#staging, positionAt(contents, start), positionAt(contents, end));
    // A segment has no recurrent state, and sharing the empty sequence's drops it.
    this.context.copy(this.#empty, this.#staging);
    return this.context.saveLayers(this.#staging, "unwindowed", allocate).finally(() => this.clearSpares());
  }

  /** The data of a segment that holds these excerpts and nothing else. */
  async joinSegments(excerpts: readonly Excerpt[], allocate?: Allocate): Promise<Uint8Array> {
    if (!this.memory.isDivisible) return new Uint8Array();
    try {
      for (const excerpt of excerpts) await this.#append(this.#empty, excerpt);
      return await this.context.saveLayers(this.#empty, "unwindowed", allocate);
    } finally {
      this.clearSpares();
    }
  }

  /** Extends the sequence to `end`. */
  async loadSegment(sequence: Sequence, data: Uint8Array, end: number): Promise<void> {
    const { id, contents, length } = sequence;
    if (this.memory.isDivisible)
      await this.#append(id, { data, from: positionAt(contents, length), to: positionAt(contents, end) });
    sequence.length = end;
    sequence.awaitsCheckpoint = this.memory.needsCheckpoints;
  }

  async saveCheckpoint({ id, length }: Sequence): Promise<Checkpoint> {
    return { length, data: await this.context.save(id, { partial: this.memory.isDivisible }) };
  }

  async loadCheckpoint(sequence: Sequence, { data }: Checkpoint): Promise<void> {
    const { id } = sequence;
    if (this.memory.isDivisible) {
      // It is staged too, because a failed restore empties its sequence.
      this.context.copy(id, this.#staging);
      await this.context.restore(this.#staging, data, { partial: true });
      this.context.remove(id);
      this.context.copy(this.#staging, id);
      this.context.remove(this.#staging);
    } else await this.context.restore(id, data);
    sequence.awaitsCheckpoint = false;
  }

  /** Shares what a checkpoint needs of a sequence, so that one can be saved after it has moved on. `clearSpares` ends that. */
  hold(sequence: Sequence): Sequence {
    const end = positionAt(sequence.contents, sequence.length);
    this.context.copy(sequence.id, this.#staging, Math.max(0, end - this.memory.slidingWindow - 1));
    return { ...sequence, id: this.#staging };
  }

  clearSpares(): void {
    for (const id of [this.#staging, this.#empty]) this.context.remove(id);
  }

  /** Gives the memory of unused cells back to the system. */
  async trim(): Promise<void> {
    this.freedCells = 0;
    // The other memories keep data that belongs to no cell.
    if (this.memory.isDivisible) await this.context.trim();
  }

  async #append(id: number, { data, from, to }: Excerpt): Promise<void> {
    await this.context.restore(this.#staging, data);
    this.context.copy(this.#staging, id, from, to);
    this.context.remove(this.#staging);
  }
}
