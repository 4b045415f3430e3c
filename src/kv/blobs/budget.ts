import { dirname } from "node:path";
import type { BlobInfo, BlobStore } from "./blob-store";
import { deletePortion, isMember } from "./links";
import type { BlobNames } from "./names";
import { isNote, isOwn } from "./names";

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
      const name = names.parse(blob);
      const kind = isNote(blob) ? "note" : name && name.start === name.end ? "checkpoint" : "segment";
      if ((kind === "checkpoint" && name?.fits) || --room[kind] < 0 || blob.bytes > room.bytes) stale.push(blob);
      else room.bytes -= blob.bytes;
    }
    return stale;
  }

  /** Deletes whole folders, since a later segment is of no use without the earlier ones. */
  async enforce(signal: AbortSignal): Promise<void> {
    const { maxBytes } = this.store;
    if (this.#allowance >= 0 || maxBytes === Infinity) return;
    const folders = new Map<string, { bytes: number; modifiedAt: number }>();
    let total = 0;
    // Links go with the folder that they lead to.
    for (const blob of (await this.store.list(undefined, signal)).filter((each) => isOwn(each) && !isMember(each))) {
      const { bytes = 0, modifiedAt = 0 } = folders.get(dirname(blob.key)) ?? {};
      folders.set(dirname(blob.key), { bytes: bytes + blob.bytes, modifiedAt: Math.max(modifiedAt, blob.modifiedAt) });
      total += blob.bytes;
    }
    const oldestFirst = [...folders].sort(([, a], [, b]) => a.modifiedAt - b.modifiedAt);
    for (const [index, [folder, { bytes }]] of oldestFirst.entries()) {
      if (total <= maxBytes * (index === oldestFirst.length - 1 ? 1 : 1 - RESCAN_SHARE)) break;
      await deletePortion(this.store, { folder, tag: "" }, signal);
      total -= bytes;
    }
    this.#allowance = Math.min(maxBytes - total, maxBytes * RESCAN_SHARE);
  }
}
