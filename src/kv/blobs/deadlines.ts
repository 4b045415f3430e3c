import { following, untilAborted, withSignals } from "../../core/signals";
import type { BlobStore } from "./blob-store";

export interface BlobStats {
  readBytes: number;
  writtenBytes: number;
  /** Reads and writes that failed or ran out of time. */
  failures: number;
  lastFailure: string | undefined;
  /** Reads that were not tried while the store seemed dead, and writes that found the queue full or their state gone. */
  skipped: number;
}

/** After this many failures in a row, turns stop waiting for the store for `PAUSE_MS`. */
const FAILURES_WHEN_DEAD = 3;
const PAUSE_MS = 5000;
/** Moving gigabytes may take minutes, but no one piece takes this long. */
const MAX_SILENCE_MS = 30_000;

/** Bounds each wait for a blob store, whether or not the store heeds its signal, and counts what is lost. */
export class Deadlines {
  readonly #closing = following().controller;
  #failuresInARow = 0;
  #lastFailureAt = 0;

  constructor(private readonly stats: BlobStats) {}

  /** Undefined in place of any failure, since the turn can evaluate the tokens instead. */
  async read<T>(milliseconds: number, work: Work<T>, callers?: AbortSignal): Promise<T | undefined> {
    const seemsDead = this.#failuresInARow >= FAILURES_WHEN_DEAD && performance.now() - this.#lastFailureAt < PAUSE_MS;
    if (seemsDead) this.stats.skipped++;
    return seemsDead ? undefined : this.within(milliseconds, work, callers).catch(() => undefined);
  }

  /** It also ends when the tier is closed. */
  within<T>(milliseconds: number, work: Work<T>, callers?: AbortSignal): Promise<T> {
    return this.#counted(
      callers,
      withSignals([callers, this.closing], (signal) => this.bound(milliseconds, work, signal)),
    );
  }

  async bound<T>(milliseconds: number, work: Work<T>, callers?: AbortSignal): Promise<T> {
    const { controller, release } = following(callers);
    let [left, since] = [milliseconds, 0];
    let timer: NodeJS.Timeout | undefined;
    const startClock = (): void => {
      const wait = Math.min(left, MAX_SILENCE_MS);
      const giveUp = (): void => controller.abort(new Error(`no answer within ${Math.round(wait)} ms`));
      [since, timer] = [performance.now(), setTimeout(giveUp, wait)];
    };
    const offTheClock: OffTheClock = async (other) => {
      clearTimeout(timer);
      left -= performance.now() - since;
      await other;
      controller.signal.throwIfAborted();
      startClock();
    };
    startClock();
    try {
      return await untilAborted(controller.signal, () => work(controller.signal, offTheClock));
    } finally {
      clearTimeout(timer);
      release();
    }
  }

  /** The same store, with a limit on each call. It works after the tier is closed, too. */
  forEachCall(store: BlobStore, milliseconds: number): BlobStore {
    const call = <T>(callers: AbortSignal, work: Work<T>): Promise<T> =>
      this.#counted(callers, this.bound(milliseconds, work, callers));
    return {
      maxBytes: store.maxBytes,
      list: (folder, signal, enough) => call(signal, (own) => store.list(folder, own, enough)),
      get: (key, signal) => call(signal, (own) => store.get(key, own)),
      put: (key, parts, signal) => call(signal, (own) => store.put(key, parts, own)),
      delete: (keys, signal) => call(signal, (own) => store.delete(keys, own)),
    };
  }

  get closing(): AbortSignal {
    return this.#closing.signal;
  }

  close(): void {
    this.#closing.abort();
  }

  async #counted<T>(callers: AbortSignal | undefined, work: Promise<T>): Promise<T> {
    try {
      const result = await work;
      this.#failuresInARow = 0;
      return result;
    } catch (error) {
      if (callers?.aborted) throw error;
      countFailure(this.stats, error as Error);
      this.#failuresInARow++;
      this.#lastFailureAt = performance.now();
      throw error;
    }
  }
}

export function countFailure(stats: BlobStats, error: Error): void {
  Object.assign(stats, { failures: stats.failures + 1, lastFailure: error?.message });
}

/** Shows that work is getting on, and waits for something that is not the store. That wait does not count. */
export type OffTheClock = (other?: Promise<void>) => Promise<void>;

type Work<T> = (signal: AbortSignal, offTheClock: OffTheClock) => Promise<T>;
