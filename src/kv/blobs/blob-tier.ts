import type { Checkpoint, Fingerprint, SavedState, Segment } from "../../core/saved-kv";
import { frameState, readState } from "../kv-sections";
import { SectionReader } from "../sections";
import type { BlobInfo, BlobStore } from "./blob-store";
import { type BlobName, type BlobNames, isOwnKey } from "./names";

export interface BlobCounts {
  readBytes: number;
  writtenBytes: number;
}

/** What the cache holds of a prompt. A segment is only copied out if it has to be written. */
export interface Holdings {
  segments: readonly { start: number; end: number; read(): Promise<Segment> }[];
  checkpoints: readonly Checkpoint[];
}

/** Each process looks at the whole store again after writing this share of the budget. */
const RESCAN_SHARE = 1 / 16;

/** Moves segments and checkpoints to and from a blob store, and keeps it within its budget. */
export class BlobTier {
  readonly counts: BlobCounts = { readBytes: 0, writtenBytes: 0 };
  /** How much may be written before the next look. */
  #allowance = 0;

  constructor(
    private readonly store: BlobStore,
    private readonly fingerprint: Fingerprint,
  ) {}

  /** What the store has of the prompt past its first `held` tokens. A damaged blob is deleted, and left out. */
  async read(names: BlobNames, held: number, signal: AbortSignal): Promise<SavedState[]> {
    const found = (await this.#list(names, signal))
      .flatMap(({ key }) => names.parse(key) ?? [])
      .filter(({ enters }) => enters);
    const wanted: BlobName[] = [];
    let reach = held;
    for (;;) {
      const next = found.filter(({ start, end }) => start <= reach && end > reach && start < end);
      // One that parts from the prompt on the way is still good up to there, where another may start.
      const best = next
        .sort((a, b) => Number(b.fits) - Number(a.fits) || b.end - a.end)
        .find((blob) => !wanted.includes(blob));
      if (best === undefined) break;
      wanted.push(best);
      reach = best.fits
        ? best.end
        : Math.min(...found.filter(({ start, end }) => start > reach && start < end).map(({ start }) => start));
    }
    const checkpoint = found.filter(({ start, end }) => start === end).sort((a, b) => b.end - a.end)[0];
    const states = await Promise.all(
      [...wanted, ...(checkpoint ? [checkpoint] : [])].map(({ key }) => this.#get(key, signal)),
    );
    return states.filter((state) => state !== undefined);
  }

  /** Writes what the store lacks, and deletes the conversation's blobs that it has moved on from. */
  async write(names: BlobNames, { segments, checkpoints }: Holdings, signal: AbortSignal): Promise<void> {
    const listed = await this.#list(names, signal);
    const present = new Set(listed.map(({ key }) => key));
    const current = new Set<string>();
    let bytes = 0;
    const put = async (start: number, end: number, read: () => Promise<Partial<SavedState>>): Promise<void> => {
      const key = names.keyOf(start, end);
      current.add(key);
      bytes += listed.find((blob) => blob.key === key)?.bytes ?? 0;
      if (present.has(key) || bytes > this.store.maxBytes) return;
      const parts = await frameState({
        fingerprint: this.fingerprint,
        segments: [],
        checkpoints: [],
        ...(await read()),
      });
      const size = parts.reduce((sum, { length }) => sum + length, 0);
      bytes += size;
      if (bytes > this.store.maxBytes) return;
      await this.store.put(key, parts, signal);
      this.counts.writtenBytes += size;
      this.#allowance -= size;
    };
    for (const { start, end, read } of segments) await put(start, end, async () => ({ segments: [await read()] }));
    for (const checkpoint of checkpoints)
      await put(checkpoint.position, checkpoint.position, async () => ({ checkpoints: [checkpoint] }));

    // Blobs past our end may be a later turn's, from another process.
    const reach = segments.at(-1)?.end ?? 0;
    const isLeftBehind = (key: string): boolean =>
      key.startsWith(names.ownFolder) && !current.has(key) && (names.parse(key)?.start ?? reach) < reach;
    await this.#delete([...present].filter(isLeftBehind), signal);
    if (this.#allowance < 0 && this.store.maxBytes < Infinity) await this.#enforceBudget(signal);
  }

  async deleteFolder(folder: string, signal: AbortSignal): Promise<void> {
    await this.#delete(
      (await this.store.list(folder, signal)).map(({ key }) => key),
      signal,
    );
  }

  async #list({ headFolder, ownFolder }: BlobNames, signal: AbortSignal): Promise<BlobInfo[]> {
    return (await Promise.all([headFolder, ownFolder].map((folder) => this.store.list(folder, signal)))).flat();
  }

  async #get(key: string, signal: AbortSignal): Promise<SavedState | undefined> {
    const bytes = await this.store.get(key, signal).catch(() => undefined);
    if (bytes === undefined) return undefined;
    this.counts.readBytes += bytes.length;
    try {
      return await readState(
        new SectionReader({ size: bytes.length, read: (at, length) => bytes.subarray(at, at + length) }),
      );
    } catch {
      return void (await this.#delete([key], signal));
    }
  }

  async #delete(keys: string[], signal: AbortSignal): Promise<void> {
    if (keys.length > 0) await this.store.delete(keys.filter(isOwnKey), signal);
  }

  /** Deletes whole folders, since a later segment is of no use without the earlier ones. */
  async #enforceBudget(signal: AbortSignal): Promise<void> {
    const folders = new Map<string, { keys: string[]; bytes: number; modifiedAt: number }>();
    let total = 0;
    for (const { key, bytes, modifiedAt } of await this.store.list(undefined, signal)) {
      if (!isOwnKey(key)) continue;
      const folder = folders.get(key.slice(0, 32)) ?? { keys: [], bytes: 0, modifiedAt: 0 };
      folder.keys.push(key);
      folder.bytes += bytes;
      folder.modifiedAt = Math.max(folder.modifiedAt, modifiedAt);
      folders.set(key.slice(0, 32), folder);
      total += bytes;
    }
    const { maxBytes } = this.store;
    const oldestFirst = [...folders.values()].sort((a, b) => a.modifiedAt - b.modifiedAt);
    for (const folder of oldestFirst) {
      if (total <= maxBytes * (folder === oldestFirst.at(-1) ? 1 : 1 - RESCAN_SHARE)) break;
      await this.#delete(folder.keys, signal);
      total -= folder.bytes;
    }
    this.#allowance = Math.min(maxBytes - total, maxBytes * RESCAN_SHARE);
  }
}
