import { is, isKey, type Options, optional, readOptions } from "../core/checks";
import { holderOf } from "../core/claims";
import { type Engine, expectEngine } from "../core/engine";
import { eraseFromCaches } from "../core/erasure";
import { withSignals } from "../core/signals";
import { guarded } from "../stores/guarded";
import type { Store } from "../stores/store";
import { Journal, type StoreLocation } from "./journal";

const ownerOptions = { store: is.having<Store>("append"), owner: isKey, signal: optional(is.signal) };
export interface OwnerLocation extends Options<typeof ownerOptions> {}

const PAGE = 1000;

/** The caches are erased whether or not the store had the log, so that a retry finishes the job. */
export async function deleteConversation(engine: Engine, location: StoreLocation): Promise<boolean> {
  const journal = new Journal(location);
  return withSignals([location.signal, expectEngine(engine).disposal], async (signal) => {
    const existed = await journal.delete(signal);
    await eraseFromCaches(engine, [holderOf(location.owner, location.id)], { signal });
    return existed;
  });
}

export async function deleteOwner(engine: Engine, location: OwnerLocation): Promise<number> {
  const { store, owner, signal: callers } = readOptions(ownerOptions, location, "the options");
  return withSignals([callers, expectEngine(engine).disposal], async (signal) => {
    const { list, delete: remove } = guarded(store, signal);
    const tried = new Set<string>();
    let deleted = 0;
    // A conversation that is written to meanwhile moves to the first page, so the listing is repeated until it shows nothing new.
    for (let before = -1; tried.size > before; ) {
      before = tried.size;
      let cursor: string | undefined;
      do {
        const page = await list({ owner, limit: PAGE, cursor });
        for (const { id } of page.conversations) {
          tried.add(id);
          if (await remove({ owner, id })) deleted++;
        }
        cursor = page.cursor;
      } while (cursor !== undefined);
    }
    await eraseFromCaches(engine, [...Array.from(tried, (id) => holderOf(owner, id)), holderOf(owner)], { signal });
    return deleted;
  });
}
