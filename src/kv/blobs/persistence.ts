import { setMaxListeners } from "node:events";
import type { PromptRequest } from "../../core/engine";
import { KvchatError } from "../../core/errors";
import { defer, onAbort, Serial } from "../../core/lifetime";
import { Lru } from "../../core/lru";
import type { Prompt } from "../../prompt/prompt";
import type { Exporter } from "../transfer";
import type { BlobCounts, BlobTier } from "./blob-tier";
import { BlobNames, privateFolder } from "./names";

export interface BlobStats extends BlobCounts {
  failures: number;
  lastFailure: string | undefined;
}

type Named = Pick<PromptRequest, "owner" | "cacheKey">;

const WRITE_TIMEOUT_MS = 30_000;
const READ_TIMEOUT_MS = { min: 250, max: 30_000 };
const CLOSE_TIMEOUT_MS = 5000;
/** After a failure the store is left alone for this long, so that a dead one delays few turns. */
const PAUSE_MS = 5000;
const MAX_PENDING_WRITES = 256;
/** Each holds a whole conversation's state in memory. */
const CONCURRENT_READS = 4;
const MAX_DELETED = 10_000;

/** Reads the blob tier before a turn and writes it afterwards. A slow or dead store costs time, never a turn. */
export class Persistence {
  /** The latest prompt of each conversation that is yet to be written, by folder. */
  readonly #pending = new Map<string, Prompt>();
  /** Folders that work begun before their deletion must not write again. */
  readonly #deleted = new Lru<string, true>(MAX_DELETED);
  readonly #writes = new Serial();
  readonly #reads = Array.from({ length: CONCURRENT_READS }, () => new Serial());
  #queuedReads = 0;
  readonly #closing = new AbortController();
  #pausedUntil = 0;
  #failures = 0;
  #lastFailure: string | undefined;

  constructor(
    private readonly tier: BlobTier,
    private readonly model: string,
    private readonly exporter: Exporter,
  ) {
    setMaxListeners(0, this.#closing.signal);
  }

  get stats(): BlobStats {
    return { ...this.tier.counts, failures: this.#failures, lastFailure: this.#lastFailure };
  }

  /** Gives up after `patience`, which is about what evaluating the tokens would take. */
  async load(
    request: Named,
    prompt: Prompt,
    held: number,
    patience: number,
    signal: AbortSignal | undefined,
  ): Promise<void> {
    if (request.cacheKey === undefined) return;
    const names = new BlobNames(this.model, prompt, privateFolder(request.owner, request.cacheKey));
    const timeout = Math.min(READ_TIMEOUT_MS.max, Math.max(READ_TIMEOUT_MS.min, patience));
    const lane = this.#reads.find(({ idle }) => idle) ?? this.#reads[this.#queuedReads++ % CONCURRENT_READS]!;
    const reading = lane.run(async () => {
      if (signal?.aborted || performance.now() < this.#pausedUntil) return;
      const states = await this.#within(timeout, (own) => this.tier.read(names, held, own), signal).catch(() => []);
      const segments = states.flatMap((state) => state.segments);
      await this.exporter.adopt(prompt, { segments, checkpoints: states.flatMap((state) => state.checkpoints) });
    });
    const aborted = defer();
    await Promise.race([reading, aborted.promise]).finally(onAbort(signal, aborted.resolve));
  }

  store({ owner, cacheKey }: Named, prompt: Prompt): void {
    if (cacheKey === undefined) return;
    const folder = privateFolder(owner, cacheKey);
    if (this.#deleted.get(folder)) return;
    const isQueued = this.#pending.has(folder);
    if (!isQueued && this.#pending.size >= MAX_PENDING_WRITES) return;
    this.#pending.set(folder, prompt);
    if (!isQueued) this.#writes.run(() => this.#write(folder)).catch(() => {});
  }

  /** A new turn means that the conversation goes on, as after `clear`. */
  noteTurn({ owner, cacheKey }: Named): void {
    if (cacheKey !== undefined) this.#deleted.delete(privateFolder(owner, cacheKey));
  }

  async forget({ owner, cacheKey }: Named): Promise<void> {
    const folder = privateFolder(owner, cacheKey!);
    this.#pending.delete(folder);
    this.#deleted.add(folder, true, 1);
    this.#deleted.trim();
    const deletion = this.#writes.run(() =>
      this.#within(WRITE_TIMEOUT_MS, (signal) => this.tier.deleteFolder(folder, signal)),
    );
    await deletion.catch((cause) => {
      throw new KvchatError("STORE_FAILED", `Cannot delete the conversation's KV segments: ${cause.message}`, {
        cause,
      });
    });
  }

  get writing(): boolean {
    return !this.#writes.idle;
  }

  drained(): Promise<void> {
    return this.#writes.drained();
  }

  /** Finishes the pending writes, unless they take too long. */
  async close(): Promise<void> {
    const timer = setTimeout(() => this.#closing.abort(), CLOSE_TIMEOUT_MS);
    await this.drained();
    clearTimeout(timer);
    this.#closing.abort();
  }

  async #write(folder: string): Promise<void> {
    const prompt = this.#pending.get(folder);
    this.#pending.delete(folder);
    if (prompt === undefined || performance.now() < this.#pausedUntil || this.#closing.signal.aborted) return;
    const holdings = await this.exporter.holdingsOf(prompt);
    const names = new BlobNames(this.model, prompt, folder);
    await this.#within(WRITE_TIMEOUT_MS, (signal) => this.tier.write(names, holdings, signal));
  }

  /** Stops waiting when time is up, whether or not the store heeds its signal. */
  async #within<T>(milliseconds: number, work: (signal: AbortSignal) => Promise<T>, callers?: AbortSignal): Promise<T> {
    const controller = new AbortController();
    const interrupted = defer<never>();
    const stop = (reason: string) => (): void => {
      interrupted.reject(new Error(reason));
      controller.abort();
    };
    const timer = setTimeout(stop(`no answer within ${Math.round(milliseconds)} ms`), milliseconds);
    const listeners = [callers, this.#closing.signal].map((signal) => onAbort(signal, stop("interrupted")));
    try {
      return await Promise.race([interrupted.promise, work(controller.signal)]);
    } catch (error) {
      if (callers?.aborted) throw error;
      this.#failures++;
      this.#lastFailure = (error as Error).message;
      this.#pausedUntil = performance.now() + PAUSE_MS;
      throw error;
    } finally {
      clearTimeout(timer);
      for (const stopListening of listeners) stopListening();
    }
  }
}
