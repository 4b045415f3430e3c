import type { Context } from "../llama/context";
import type { Model } from "../llama/model";

/** How the kinds of model memory differ. */
export interface Memory {
  /** A recurrent memory has one state for each sequence, and so never runs out of cells. */
  readonly hasCells: boolean;
  /** A range of cells can be shared, saved and loaded. Otherwise segments are empty, and a checkpoint holds everything. */
  readonly isDivisible: boolean;
  /** Some layers keep only their latest contents, so a prefix comes back only with a checkpoint of those layers. */
  readonly needsCheckpoints: boolean;
  /** The last step's tokens can be removed, as wrong guesses must be. */
  readonly takesBackGuesses: boolean;
  /** Whether a sequence can be cut back to `position` and go on. `oldest` gives the first position that it holds. */
  canRewind(position: number, oldest: () => number): boolean;
}

type Kind = Pick<Model["info"], "memory" | "slidingWindow">;

/** `context` must still be empty. */
export function memoryOf({ memory, slidingWindow }: Kind, context: Context): Memory {
  const layout = { hasCells: memory !== "recurrent", isDivisible: copiesRanges(context) };
  // Hybrid and recurrent models fold each token into one state, which cannot give it back.
  if (!layout.isDivisible || memory === "hybrid" || memory === "recurrent")
    return { ...layout, needsCheckpoints: true, takesBackGuesses: false, canRewind: () => false };
  if (memory === "dense") return { ...layout, needsCheckpoints: false, takesBackGuesses: true, canRewind: () => true };
  const canRewind: Memory["canRewind"] = (position, oldest) => oldest() <= Math.max(0, position - slidingWindow + 1);
  return { ...layout, needsCheckpoints: true, takesBackGuesses: true, canRewind };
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
