import type { Checkpoint, Segment } from "../core/saved-kv";
import type { Context } from "../llama/context";
import type { Scoped } from "../prompt/prompt";
import { positionAt } from "../prompt/spans";
import type { Memory } from "./memory";
import type { Shift } from "./plan";

/** Two sequences that follow those of conversations: one to stage segments in, and one never used. */
export const SPARE_SEQUENCES = 2;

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

/**
 * Cuts, shares, saves and loads the cells of sequences, turning the cache's lengths into llama.cpp's positions.
 * llama.cpp saves and loads only whole sequences, so a range passes through a staging one that shares its cells.
 */
export class Cells {
  readonly #staging: number;
  readonly #empty: number;

  constructor(
    private readonly context: Context,
    private readonly memory: Memory,
  ) {
    this.#staging = context.info.sequences - 1;
    this.#empty = context.info.sequences - 2;
  }

  /** Removes what the sequence holds past `length`. */
  cut(sequence: Sequence, length: number): void {
    this.context.remove(sequence.id, positionAt(sequence.contents, length));
    sequence.length = length;
    sequence.settled = Math.min(sequence.settled, length);
  }

  share(source: Sequence, target: Sequence, length: number): void {
    this.context.copy(source.id, target.id, 0, positionAt(source.contents, length));
  }

  /** Removes a sequence's recurrent state, if any, after which its cells can be cut anywhere. */
  dropRecurrentState(id: number): void {
    this.context.copy(this.#empty, id);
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

  async saveSegment({ id, contents }: Sequence, start: number, end: number): Promise<Segment> {
    const tokens = contents.tokens.slice(start, end);
    if (!this.memory.isDivisible) return { start, tokens, data: new Uint8Array() };
    this.context.copy(id, this.#staging, positionAt(contents, start), positionAt(contents, end));
    this.dropRecurrentState(this.#staging);
    return { start, tokens, data: await this.#saveStaged() };
  }

  /** A copy of a segment that holds nothing from `end` on, which is at `position`. */
  async shortenSegment({ start, tokens, data }: Segment, end: number, position: number): Promise<Segment> {
    const kept = { start, tokens: tokens.slice(0, end - start) };
    if (!this.memory.isDivisible) return { ...kept, data };
    await this.context.restore(this.#staging, data);
    this.context.remove(this.#staging, position);
    return { ...kept, data: await this.#saveStaged() };
  }

  /** Extends the sequence to `end`. */
  async loadSegment(sequence: Sequence, { data }: Segment, end: number): Promise<void> {
    const { id, contents, length } = sequence;
    if (this.memory.isDivisible) {
      await this.context.restore(this.#staging, data);
      this.context.copy(this.#staging, id, positionAt(contents, length), positionAt(contents, end));
      this.context.remove(this.#staging);
    }
    sequence.length = end;
  }

  async saveCheckpoint({ id, length }: Sequence): Promise<Checkpoint> {
    return { length, data: await this.context.save(id, { partial: this.memory.isDivisible }) };
  }

  /** Staged too, because a failed restore empties its sequence. */
  async loadCheckpoint({ id }: Sequence, { data }: Checkpoint): Promise<void> {
    if (!this.memory.isDivisible) return this.context.restore(id, data);
    this.context.copy(id, this.#staging);
    await this.context.restore(this.#staging, data, { partial: true });
    this.context.remove(id);
    this.context.copy(this.#staging, id);
    this.context.remove(this.#staging);
  }

  #saveStaged(): Promise<Uint8Array> {
    return this.context.save(this.#staging).finally(() => this.context.remove(this.#staging));
  }
}
