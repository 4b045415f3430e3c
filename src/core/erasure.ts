import { voidClaimsOf } from "./claims";
import type { Engine, PromptRequest } from "./engine";
import { purgeMemos } from "./memo";
import { withGrace, withSignals } from "./signals";

export interface ErasureOptions {
  signal?: AbortSignal | undefined;
  /** Called once the old claims are void: the prompt that the conversation goes on from, which may stay cached. */
  kept?(): PromptRequest;
}

/** Removes from every cache what was derived from the text of these conversations or owners; see `holderOf`. */
export async function eraseFromCaches(
  engine: Engine,
  holders: readonly string[],
  options: ErasureOptions = {},
): Promise<void> {
  for (const holder of holders) voidClaimsOf(holder);
  purgeMemos();
  const erasing = engine.eraseKv?.(holders, options.kept?.());
  if (erasing)
    await withSignals([options.signal, engine.disposal], (signal) => withGrace(signal, "the KV cache", erasing));
}
