import type { Context } from "../llama/context";
import type { Model } from "../llama/model";

/** The most tokens in a segment. The pool has this many spare cells, to stage one in. */
export const MAX_SEGMENT_TOKENS = 256;
/** A large model's segments have fewer, so that moving one takes little memory and holds up no stream. */
const SEGMENT = { bytes: 2 ** 24, minTokens: 32 };

/** How the kinds of model memory differ. */
export interface Memory {
  /** What one more token adds to the state. A recurrent memory has one state for each sequence, so there it is 0. */
  readonly cellBytes: number;
  readonly segmentTokens: number;
  /** 0 if no layer has one. */
  readonly slidingWindow: number;
  /** A range of cells can be shared, saved and loaded. Otherwise segments are empty, and a checkpoint holds everything. */
  readonly isDivisible: boolean;
  /** Some layers keep only their latest contents, so a prefix comes back only with a checkpoint of those layers. */
  readonly needsCheckpoints: boolean;
  /** How many of the last step's tokens can be removed, as wrong guesses must be. */
  readonly maxGuesses: number;
  /** A step with runs of different lengths takes several passes, and only the last can be taken back. */
  readonly needsEvenGuesses: boolean;
  /** Whether a sequence can be cut back to `position` and go on. `oldest` gives the first position that it holds. */
  canRewind(position: number, oldest: () => number): boolean;
}

type Kind = Pick<Model["info"], "memory" | "slidingWindow">;

/** `context` must still be empty. */
export function memoryOf({ memory, slidingWindow }: Kind, context: Context, cellBytes: number): Memory {
  const fitting = Math.max(SEGMENT.minTokens, Math.floor(SEGMENT.bytes / cellBytes));
  const layout = {
    cellBytes,
    slidingWindow,
    segmentTokens: Math.min(MAX_SEGMENT_TOKENS, fitting),
    isDivisible: copiesRanges(context),
  };
  // Hybrid and recurrent models fold each token into one state. Some can keep a few earlier states for one step.
  if (!layout.isDivisible || memory === "hybrid" || memory === "recurrent") {
    const guessing = { maxGuesses: context.info.rollback, needsEvenGuesses: true };
    return { ...layout, ...guessing, needsCheckpoints: true, canRewind: () => false };
  }
  const guessing = { maxGuesses: Infinity, needsEvenGuesses: false };
  if (memory === "dense") return { ...layout, ...guessing, needsCheckpoints: false, canRewind: () => true };
  const canRewind: Memory["canRewind"] = (position, oldest) => oldest() <= Math.max(0, position - slidingWindow + 1);
  return { ...layout, ...guessing, needsCheckpoints: true, canRewind };
}

/** llama.cpp has no way to ask. Memories that pool cells for sparse attention refuse, before they change anything. */
function copiesRanges(context: Context): boolean {
  try {
    context.copy(0, 1, 0, 1);
    return true;
  } catch {
    return false;
  }
}
