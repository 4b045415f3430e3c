import { voidClaimsOf } from "./claims";
import type { Engine, PromptRequest } from "./engine";
import { purgeMemos } from "./memo";
import { withGrace, withSignals } from "./signals";
import { WeakList } from "./weak-list";

export interface ErasureOptions {
  signal?: AbortSignal | undefined;
  /** Called once the old claims are void: the prompt that the conversation goes on from, which may stay cached. */
  kept?(): PromptRequest;
}

/** A conversation may have used any engine of the process, so all drop what is void from their memory. */
export const enginesWithKv = new WeakList<Required<Pick<Engine, "eraseKv">>>();

/** Removes from every cache what was derived from the text of these conversations or owners; see `holderOf`. */
export async function eraseFromCaches(
  engine: Engine,
  holders: readonly string[],
  options: ErasureOptions = {},
): Promise<void> {
  for (const holder of holders) voidClaimsOf(holder);
  purgeMemos();
  const others = enginesWithKv.items().filter((other) => other !== engine);
  const erasing = Promise.all([
    engine.eraseKv?.(holders, options.kept?.()),
    ...others.map((other) => other.eraseKv([])),
  ]);
  await withSignals([options.signal, engine.disposal], (signal) => withGrace(signal, "the KV cache", erasing));
}
