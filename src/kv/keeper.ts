import { isVoid } from "../core/claims";
import type { Scoped } from "../prompt/prompt";
import type { Cells, Sequence } from "./cells";
import type { Memory } from "./memory";
import { type RamTier, type StoredPath, stretchesOf } from "./ram-tier";

/** Puts what live sequences hold in the RAM tier: their checkpoints as they come, and their cells when those must leave. */
export class Keeper {
  constructor(
    private readonly ram: RamTier,
    private readonly cells: Cells,
    private readonly memory: Memory,
  ) {}

  /** Copies to the RAM tier what it lacks of the sequence, as far as its budget goes. */
  async store(sequence: Sequence): Promise<void> {
    const path = await this.checkpoint(sequence);
    for (const { segment, end } of stretchesOf(path)) {
      if (!this.ram.has(segment)) return;
      if (segment.filled >= end) continue;
      const data = await this.cells.saveSegment(sequence, segment.start, end).catch(ifUnsaved);
      if (data === undefined) return;
      this.ram.fill(segment, end, data);
    }
  }

  /** Gives the RAM tier the sequence's tokens and, if the model needs one, its checkpoint. The cells stay where they are. */
  async checkpoint(sequence: Sequence, contents: Scoped = sequence.contents): Promise<StoredPath> {
    const { length, awaitsCheckpoint } = sequence;
    const path = this.addPath(contents, isVoid(contents.claim) ? 0 : length);
    const isMissing = path.length === length && length > (path.checkpoint?.length ?? 0);
    if (this.memory.needsCheckpoints && isMissing && !awaitsCheckpoint) {
      const checkpoint = await this.cells.saveCheckpoint(sequence).catch(ifUnsaved);
      if (checkpoint) this.ram.addCheckpoint(contents, checkpoint);
    }
    return path;
  }

  /** Makes sure that the RAM tier has segments for the first `length` tokens, if only ones without data. */
  addPath(prompt: Scoped, length: number): StoredPath {
    const before = this.ram.find(prompt, length);
    this.ram.touch(before);
    // Where a checkpoint holds everything, an empty segment is complete.
    const data = this.memory.isDivisible ? undefined : new Uint8Array();
    for (let end = before.length; end < length; ) {
      end = Math.min(length, this.cells.segmentEnd(prompt, end));
      if (!this.ram.addSegment(prompt, end, data)) break;
    }
    return this.ram.find(prompt, length);
  }
}

/** There was no memory for the copy, or a shift is yet to be applied. The tokens are evaluated again when needed. */
function ifUnsaved(): undefined {
  return undefined;
}
