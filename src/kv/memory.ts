import type { Model } from "../llama/model";

/** How the kinds of model memory differ. Every kind's cells can be shared, saved and loaded in part. */
export interface Memory {
  /** Some layers keep only their latest contents, so a prefix comes back only with a checkpoint of those layers. */
  readonly needsCheckpoints: boolean;
  /** The last step's tokens can be removed, as wrong guesses must be. */
  readonly takesBackGuesses: boolean;
  /** Whether a sequence can be cut back to `position` and go on. `oldest` gives the first position that it holds. */
  canRewind(position: number, oldest: () => number): boolean;
}

export function memoryOf({ memory, slidingWindow }: Pick<Model["info"], "memory" | "slidingWindow">): Memory {
  if (memory === "dense") return { needsCheckpoints: false, takesBackGuesses: true, canRewind: () => true };
  // Hybrid and recurrent models fold each token into one state, which cannot give it back.
  if (memory !== "sliding") return { needsCheckpoints: true, takesBackGuesses: false, canRewind: () => false };
  const canRewind: Memory["canRewind"] = (position, oldest) => oldest() <= Math.max(0, position - slidingWindow + 1);
  return { needsCheckpoints: true, takesBackGuesses: true, canRewind };
}
