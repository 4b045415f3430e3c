import type { MemoryKind } from "../llama/model";

export interface Memory {
  kind: MemoryKind;
  slidingWindow: number;
}

/** What one live sequence holds of the wanted tokens. */
export interface LiveMatch {
  common: number;
  length: number;
  firstPosition: number;
}

/** How far the RAM tier holds the wanted tokens, and its last checkpoint within that; 0 for none. */
export interface StoredMatch {
  length: number;
  checkpoint: number;
}

export interface Plan {
  /** The tokens that need no evaluation. */
  length: number;
  /** The index of the live sequence that supplies the first `liveLength` of them; the RAM tier has the rest. */
  source: number;
  liveLength: number;
  /** The layers that cannot rewind must come from the checkpoint at `length`. */
  fromCheckpoint: boolean;
}

/** Chooses the longest exact prefix to resume from. The kinds of memory differ only here. */
export function planReuse(memory: Memory, live: readonly LiveMatch[], stored: StoredMatch): Plan {
  const direct = longest(live.map((match) => (canResume(memory, match) ? match.common : 0)));
  const storedLength = memory.kind === "dense" ? stored.length : stored.checkpoint;
  if (direct.length >= storedLength) {
    return { length: direct.length, source: direct.index, liveLength: direct.length, fromCheckpoint: false };
  }
  const cells = longest(live.map(({ common }) => Math.min(common, storedLength)));
  return {
    length: storedLength,
    source: cells.index,
    liveLength: cells.length,
    fromCheckpoint: memory.kind !== "dense",
  };
}

function canResume({ kind, slidingWindow }: Memory, { common, length, firstPosition }: LiveMatch): boolean {
  if (kind === "dense" || common === length) return true;
  return kind === "sliding" && firstPosition <= Math.max(0, common - slidingWindow + 1);
}

function longest(lengths: readonly number[]): { index: number; length: number } {
  const length = Math.max(0, ...lengths);
  return { index: length > 0 ? lengths.indexOf(length) : -1, length };
}
