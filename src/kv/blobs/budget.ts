import { dirname } from "node:path";
import type { BlobInfo, BlobStore } from "./blob-store";

/** Each process looks at the whole store again after writing this share of the budget. */
const RESCAN_SHARE = 1 / 16;
/** What a shared folder keeps beside the chat that wrote to it last. The count bounds the cost of listing it. */
const OTHER_CHATS = { share: 1 / 4, blobs: 1024 };

/** Keeps a blob store within its `maxBytes`. */
export class Budget {
  /** How much may be written before the next look. */
  #allowance = 0;

  constructor(private readonly store: BlobStore) {}

  spend(bytes: number): void {
    this.#allowance -= bytes;
  }

  /** The oldest of these blobs, which a shared folder has no room for. */
  pastShare(blobs: readonly BlobInfo[]): BlobInfo[] {
    const newestFirst = blobs.toSorted((a, b) => b.modifiedAt - a.modifiedAt);
    let [kept, room] = [0, this.store.maxBytes * OTHER_CHATS.share];
    for (const { bytes } of newestFirst.slice(0, OTHER_CHATS.blobs)) {
      room -= bytes;
      if (room >= 0) kept++;
    }
    return newestFirst.slice(kept);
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
