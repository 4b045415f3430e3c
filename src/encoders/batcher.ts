import { KvchatError } from "../core/errors";
import { defer, type Pending } from "../core/lifetime";
import type { Context } from "../llama/context";
import { FairQueue } from "../scheduler/fair-queue";

/** Attention spans the whole batch, so a larger one is slower for each token. A longer text goes alone. */
const BATCH_TOKENS = 256;

type Item = { call: string; tokens: Int32Array; signal: AbortSignal; outcome: PromiseWithResolvers<Float32Array> };

/** Packs the texts of all calls into batches. Calls take turns, so a short one never waits for all of a long one. */
export class Batcher {
  readonly #queue = new FairQueue<Item>(({ call }) => call);
  #calls = 0;
  loop: Pending;

  constructor(private readonly context: Context) {}

  /** Texts that are still waiting when `signal` is aborted are dropped, and never settle. */
  run(texts: readonly Int32Array[], signal: AbortSignal): Promise<Float32Array[]> {
    const call = String(++this.#calls);
    const items = texts.map((tokens) => ({ call, tokens, signal, outcome: defer<Float32Array>() }));
    for (const item of items) this.#queue.add(item);
    this.loop ??= this.#runLoop();
    return Promise.all(items.map(({ outcome }) => outcome.promise));
  }

  async #runLoop(): Promise<void> {
    // Lets calls that were made together share a batch.
    await Promise.resolve();
    for (let batch = this.#take(); batch.length > 0; batch = this.#take()) {
      try {
        const vectors = await this.context.embedAll(batch.map(({ tokens }) => tokens));
        for (const [index, vector] of vectors.entries()) {
          if (vector.every(Number.isFinite)) batch[index]?.outcome.resolve(vector);
          else
            batch[index]?.outcome.reject(
              new KvchatError("INVALID_MODEL", "The model's output is NaN, so its weights must be damaged"),
            );
        }
      } catch (error) {
        for (const { outcome } of batch) outcome.reject(error);
      }
    }
    this.loop = undefined;
  }

  #take(): Item[] {
    const { sequences, batchSize } = this.context.info;
    const batch: Item[] = [];
    for (let room = Math.min(BATCH_TOKENS, batchSize); batch.length < sequences; ) {
      const [item] = this.#queue;
      if (!item || (batch.length > 0 && item.tokens.length > room)) break;
      this.#queue.remove(item);
      if (item.signal.aborted) continue;
      batch.push(item);
      room -= item.tokens.length;
    }
    return batch;
  }
}
