import type { Checkpoint, Segment } from "../core/saved-kv";
import type { Context } from "../llama/context";

/** Two sequences that follow those of conversations: one to stage segments in, and one never used. */
export const SPARE_SEQUENCES = 2;

/**
 * Saves and restores ranges of a sequence. llama.cpp only handles whole sequences, so a range passes
 * through a staging sequence that shares its cells.
 */
export class Cells {
  readonly #staging: number;
  readonly #empty: number;

  constructor(private readonly context: Context) {
    this.#staging = context.info.sequences - 1;
    this.#empty = context.info.sequences - 2;
  }

  /** Removes a sequence's recurrent state, if any, after which its cells can be cut anywhere. */
  dropRecurrentState(sequence: number): void {
    this.context.copy(this.#empty, sequence);
  }

  async saveSegment(sequence: number, tokens: Int32Array, start: number, end: number): Promise<Segment> {
    this.context.copy(sequence, this.#staging, start, end);
    this.dropRecurrentState(this.#staging);
    return { start, tokens: tokens.slice(start, end), state: await this.#saveStaged() };
  }

  /** A copy of the segment that holds nothing from `end` on. */
  async shortenSegment({ start, tokens, state }: Segment, end: number): Promise<Segment> {
    await this.context.restore(this.#staging, state);
    this.context.remove(this.#staging, end);
    return { start, tokens: tokens.slice(0, end - start), state: await this.#saveStaged() };
  }

  /** Adds the segment's positions from `from` up to `to`. */
  async loadSegment(sequence: number, { state }: Segment, from: number, to: number): Promise<void> {
    await this.context.restore(this.#staging, state);
    this.context.copy(this.#staging, sequence, from, to);
    this.context.remove(this.#staging);
  }

  async saveCheckpoint(sequence: number, position: number): Promise<Checkpoint> {
    return { position, state: await this.context.save(sequence, { partial: true }) };
  }

  /** Staged too, because a failed restore empties its sequence. */
  async loadCheckpoint(sequence: number, { state }: Checkpoint): Promise<void> {
    this.context.copy(sequence, this.#staging);
    await this.context.restore(this.#staging, state, { partial: true });
    this.context.remove(sequence);
    this.context.copy(this.#staging, sequence);
    this.context.remove(this.#staging);
  }

  #saveStaged(): Promise<Uint8Array> {
    return this.context.save(this.#staging).finally(() => this.context.remove(this.#staging));
  }
}
