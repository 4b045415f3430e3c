import { Alarm } from "../../core/alarm";
import { type Claim, isVoid } from "../../core/claims";
import type { Blobs, Home } from "../../core/engine";
import { isWholeHistory } from "../../core/engine";
import { rethrowAs } from "../../core/errors";
import { type Pending, settled } from "../../core/lifetime";
import type { Fingerprint } from "../../core/saved-kv";
import { Serial } from "../../core/serial";
import { untilAborted } from "../../core/signals";
import type { Prompt } from "../../prompt/prompt";
import type { Transfer } from "../transfer";
import { BlobFiles } from "./blob-files";
import type { BlobStore } from "./blob-store";
import { type BlobStats, Deadlines, type OffTheClock } from "./deadlines";
import { eraseHolder, expirePortions } from "./links";
import { folderOf } from "./names";

const READ_TIMEOUT_MS = { min: 250, note: 1000 };
const CLOSE_TIMEOUT_MS = 5000;
/** Erasing has no limit as a whole, since an owner may have any number of blobs. */
const ERASING_CALL_TIMEOUT_MS = 5000;
const SWEEP_DELAY_MS = { first: 250, afterFailure: 60_000 };
const MAX_PENDING_WRITES = 256;
/** Each has a few segments in memory. */
const CONCURRENT_READS = 4;

type Write = { claim: Claim | undefined; run(signal: AbortSignal, offTheClock: OffTheClock): Promise<void> };

/** The tier on disk or S3: read before a turn, and written after it. A slow or dead store costs time, never a turn. */
export class BlobTier implements Blobs {
  readonly stats: BlobStats = { readBytes: 0, writtenBytes: 0, failures: 0, lastFailure: undefined, skipped: 0 };
  readonly #deadlines = new Deadlines(this.stats);
  readonly #files: BlobFiles;
  readonly #erasingStore: BlobStore;
  /** A newer write takes the place of a waiting one with the same key. */
  readonly #pending = new Map<unknown, Write>();
  #current: { claim: Claim | undefined; done: Promise<void> } | undefined;
  readonly #writes = new Serial();
  readonly #sweeps = new Serial();
  readonly #expiry = new Alarm(() => this.#sweeps.run(() => this.#sweep()));
  readonly #reads = Array.from({ length: CONCURRENT_READS }, () => new Serial());

  constructor(
    store: BlobStore,
    fingerprint: Fingerprint,
    private readonly transfer: Transfer,
  ) {
    this.#files = new BlobFiles(store, fingerprint, this.stats);
    this.#erasingStore = this.#deadlines.forEachCall(store, ERASING_CALL_TIMEOUT_MS);
    // What earlier processes wrote may have expired since.
    this.#expiry.set(Date.now() + SWEEP_DELAY_MS.first);
  }

  get writing(): Pending {
    return this.#writes.tail ?? this.#sweeps.tail;
  }

  /** Brings what the store has past `held` tokens into the cache, unless that takes over `patience` milliseconds. */
  async load(home: Home, prompt: Prompt, held: number, patience: number, signal?: AbortSignal): Promise<void> {
    if (home.cacheKey === undefined) return;
    const timeout = Math.max(READ_TIMEOUT_MS.min, patience);
    const lane = this.#reads.reduce((a, b) => (b.size < a.size ? b : a));
    const read = async (own: AbortSignal, offTheClock: OffTheClock): Promise<void> =>
      this.transfer.adopt(prompt, await this.#files.find(home, prompt, held, own), offTheClock);
    await untilAborted(signal, () => lane.run(() => this.#deadlines.read(timeout, read, signal))).catch(() => {});
  }

  store({ owner, scope, isSealed, claim, cacheKey, previousCacheKey }: Home, prompt: Prompt): void {
    const home = { owner, scope, isSealed, claim, cacheKey, previousCacheKey };
    // Chats that share a folder must not displace each other's writes.
    this.#enqueue(home, isWholeHistory(home) ? prompt : folderOf(home), async (signal, offTheClock) => {
      await this.#files.write(home, prompt, await this.transfer.holdingsOf(prompt), signal, offTheClock);
    });
  }

  readNote<T>(home: Home, names: readonly string[]): Promise<T | undefined> {
    return this.#deadlines.read(READ_TIMEOUT_MS.note, (own) => this.#files.readNote<T>(home, names, own));
  }

  writeNote(home: Home, name: string, note: object): void {
    this.#enqueue(home, folderOf(home) + name, (signal) => this.#files.writeNote(home, name, note, signal));
  }

  /** The holders' claims must be void already. It does not queue behind other conversations' writes. */
  async erase(holders: readonly string[]): Promise<void> {
    for (const [key, { claim }] of this.#pending) if (isVoid(claim)) this.#pending.delete(key);
    const current = this.#current;
    const { signal } = new AbortController();
    try {
      if (current && isVoid(current.claim)) await this.#deadlines.bound(ERASING_CALL_TIMEOUT_MS, () => current.done);
      for (const holder of holders) await eraseHolder(this.#erasingStore, holder, signal);
    } catch (cause) {
      rethrowAs(
        "STORE_FAILED",
        "The messages are gone, but their KV state is not yet; call this again to erase it",
      )(cause);
    }
  }

  /** Finishes the pending writes, unless they take too long. */
  async close(): Promise<void> {
    const timer = setTimeout(() => this.#deadlines.close(), CLOSE_TIMEOUT_MS);
    await settled(() => [this.writing]);
    clearTimeout(timer);
    this.#deadlines.close();
    this.#expiry.clear();
  }

  async #sweep(): Promise<void> {
    const retry = (): number => Date.now() + SWEEP_DELAY_MS.afterFailure;
    this.#expiry.set(await expirePortions(this.#erasingStore, this.#deadlines.closing).catch(retry));
  }

  #enqueue({ cacheKey, claim }: Home, key: unknown, run: Write["run"]): void {
    if (cacheKey === undefined || isVoid(claim)) return;
    const isQueued = this.#pending.has(key);
    if (isQueued || this.#pending.size < MAX_PENDING_WRITES) this.#pending.set(key, { claim, run });
    else this.stats.skipped++;
    if (!isQueued && this.#pending.has(key)) this.#writes.run(() => this.#write(key));
  }

  async #write(key: unknown): Promise<void> {
    const latest = this.#pending.get(key);
    this.#pending.delete(key);
    if (latest === undefined || isVoid(latest.claim)) return;
    // A failure is counted, and the conversation's next write makes up for it.
    const done = this.#deadlines.within(Infinity, latest.run).catch(() => {});
    this.#current = { claim: latest.claim, done };
    await done;
    this.#current = undefined;
    this.#expiry.set(latest.claim?.expiresAt);
  }
}
