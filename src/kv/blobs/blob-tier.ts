import type { Blobs, Home } from "../../core/engine";
import { rethrowAs } from "../../core/errors";
import { settled } from "../../core/lifetime";
import { Lru } from "../../core/lru";
import type { Fingerprint } from "../../core/saved-kv";
import { Serial } from "../../core/serial";
import { untilAborted } from "../../core/signals";
import type { Prompt } from "../../prompt/prompt";
import type { Transfer } from "../transfer";
import { BlobFiles } from "./blob-files";
import type { BlobStore } from "./blob-store";
import { type BlobStats, Deadlines } from "./deadlines";
import { folderOf } from "./names";

const WRITE_TIMEOUT_MS = 30_000;
const READ_TIMEOUT_MS = { min: 250, max: 30_000, note: 1000 };
const CLOSE_TIMEOUT_MS = 5000;
const MAX_PENDING_WRITES = 256;
/** Each holds a whole conversation's KV state in memory. */
const CONCURRENT_READS = 4;
const MAX_DELETED = 10_000;

/** The tier on disk or S3: read before a turn, and written after it. A slow or dead store costs time, never a turn. */
export class BlobTier implements Blobs {
  readonly stats: BlobStats = { readBytes: 0, writtenBytes: 0, failures: 0, lastFailure: undefined, skipped: 0 };
  readonly #deadlines = new Deadlines(this.stats);
  readonly #files: BlobFiles;
  /** A newer write takes the place of a waiting one with the same key. */
  readonly #pending = new Map<unknown, (signal: AbortSignal) => Promise<void>>();
  /** Folders that work begun before their deletion must not write again. */
  readonly #deleted = new Lru<string, true>(MAX_DELETED);
  readonly writes = new Serial();
  readonly #reads = Array.from({ length: CONCURRENT_READS }, () => new Serial());

  constructor(
    store: BlobStore,
    fingerprint: Fingerprint,
    private readonly transfer: Transfer,
  ) {
    this.#files = new BlobFiles(store, fingerprint, this.stats);
  }

  /** Brings what the store has past `held` tokens into the cache, unless that takes over `patience` milliseconds. */
  async load(home: Home, prompt: Prompt, held: number, patience: number, signal?: AbortSignal): Promise<void> {
    if (home.cacheKey === undefined) return;
    const timeout = Math.min(READ_TIMEOUT_MS.max, Math.max(READ_TIMEOUT_MS.min, patience));
    const lane = this.#reads.reduce((a, b) => (b.size < a.size ? b : a));
    const read = async (): Promise<void> => {
      const found = await this.#deadlines.read(timeout, (own) => this.#files.read(home, prompt, held, own), signal);
      if (found) await this.transfer.adopt(prompt, found);
    };
    await untilAborted(signal, () => lane.run(read)).catch(() => {});
  }

  store({ owner, cacheKey, previousCacheKey }: Home, prompt: Prompt): void {
    const home = { owner, cacheKey, previousCacheKey };
    // Chats that share a folder must not displace each other's writes.
    this.#enqueue(home, previousCacheKey === undefined ? folderOf(home) : prompt, async (signal) => {
      await this.#files.write(home, prompt, await this.transfer.holdingsOf(prompt), signal);
    });
  }

  readNote<T>(home: Home, names: readonly string[]): Promise<T | undefined> {
    return this.#deadlines.read(READ_TIMEOUT_MS.note, (own) => this.#files.readNote<T>(home, names, own));
  }

  writeNote(home: Home, name: string, note: object): void {
    this.#enqueue(home, folderOf(home) + name, (signal) => this.#files.writeNote(home, name, note, signal));
  }

  /** A new turn means that the conversation goes on, as after `clear`. */
  allowWrites(home: Home): void {
    this.#deleted.delete(folderOf(home));
  }

  async forget(home: Home): Promise<void> {
    this.#pending.delete(folderOf(home));
    this.#deleted.add(folderOf(home), true, 1);
    this.#deleted.trim();
    const erase = (): Promise<void> => this.#deadlines.within(WRITE_TIMEOUT_MS, (own) => this.#files.erase(home, own));
    await this.writes.run(erase).catch(rethrowAs("STORE_FAILED", "Cannot delete the conversation's KV segments"));
  }

  /** Finishes the pending writes, unless they take too long. */
  async close(): Promise<void> {
    const timer = setTimeout(() => this.#deadlines.close(), CLOSE_TIMEOUT_MS);
    await settled(() => [this.writes.tail]);
    clearTimeout(timer);
    this.#deadlines.close();
  }

  #enqueue(home: Home, key: unknown, write: (signal: AbortSignal) => Promise<void>): void {
    if (home.cacheKey === undefined || this.#deleted.get(folderOf(home))) return;
    const isQueued = this.#pending.has(key);
    if (isQueued || this.#pending.size < MAX_PENDING_WRITES) this.#pending.set(key, write);
    else this.stats.skipped++;
    if (isQueued || !this.#pending.has(key)) return;
    this.writes.run(async () => {
      const latest = this.#pending.get(key);
      this.#pending.delete(key);
      // A failure is counted, and the conversation's next write makes up for it.
      if (latest) await this.#deadlines.within(WRITE_TIMEOUT_MS, latest).catch(() => {});
    });
  }
}
