import { dirname } from "node:path";
import type { BlobInfo, BlobStore } from "./blob-store";
import type { BlobNames } from "./names";

/** Each process looks at the whole store again after writing this share of the budget. */
const RESCAN_SHARE = 1 / 16;
/** What a shared folder keeps beside the chat that wrote to it last: a share of the budget, and counts by kind. */
const OTHER_CHATS = { share: 1 / 4, segment: 1024, checkpoint: 16, note: 32 };

/** Keeps a blob store within its `maxBytes`. */
export class Budget {
  /** How much may be written before the next look. */
  #allowance = 0;

  constructor(private readonly store: BlobStore) {}

  spend(bytes: number): void {
    this.#allowance -= bytes;
  }

  /** Of a shared folder's blobs that a prompt does not use: its own earlier checkpoints, and the oldest of the rest. */
  crowdedOut(unused: readonly BlobInfo[], names: BlobNames): BlobInfo[] {
    const room = { ...OTHER_CHATS, bytes: this.store.maxBytes * OTHER_CHATS.share };
    const stale: BlobInfo[] = [];
    for (const blob of unused.toSorted((a, b) => b.modifiedAt - a.modifiedAt)) {
      const name = names.parse(blob.key);
      const kind = blob.key.includes("-note-") ? "note" : name && name.start === name.end ? "checkpoint" : "segment";
      if ((kind === "checkpoint" && name?.fits) || --room[kind] < 0 || blob.bytes > room.bytes) stale.push(blob);
      else room.bytes -= blob.bytes;
    }
    return stale;
  }

  /** Deletes whole folders, since a later segment is of no use without the earlier ones. */
  async enforce(signal: AbortSignal): Promise<void> {
    const { maxBytes } = this.store;
    if (this.#allowance >= 0 || maxBytes === Infinity) return;
    const folders = new Map<string, { blobs: BlobInfo[]; bytes: number; modifiedAt: number }>();
    let total = 0;
    for (const blob of (await this.store.list(undefined, signal)).filter(isOwn)) {
      const { blobs = [], bytes = 0, modifiedAt = 0 } = folders.get(dirname(blob.key)) ?? {};
      blobs.push(blob);
      folders.set(dirname(blob.key), {
        blobs,
        bytes: bytes + blob.bytes,
        modifiedAt: Math.max(modifiedAt, blob.modifiedAt),
      });
      total += blob.bytes;
    }
    const oldestFirst = [...folders.values()].sort((a, b) => a.modifiedAt - b.modifiedAt);
    for (const folder of oldestFirst) {
      if (total <= maxBytes * (folder === oldestFirst.at(-1) ? 1 : 1 - RESCAN_SHARE)) break;
      await deleteBlobs(this.store, folder.blobs, signal);
      total -= folder.bytes;
    }
    this.#allowance = Math.min(maxBytes - total, maxBytes * RESCAN_SHARE);
  }
}

export async function deleteBlobs(store: BlobStore, blobs: { key: string }[], signal: AbortSignal): Promise<void> {
  const keys = blobs.filter(isOwn).map(({ key }) => key);
  if (keys.length > 0) await store.delete(keys, signal);
}

/** Whether a blob is kvchat's, half-written ones included; nothing else in a store is ever deleted. */
function isOwn({ key }: { key: string }): boolean {
  return /^[0-9a-f]{32}\/[0-9a-f]{16}-\d+-\d+-/.test(key);
}
