import { expectInteger } from "../../core/checks";
import { KvchatError } from "../../core/errors";
import type { ContextOptions } from "../../llama/context-options";
import { freeMemory, memoryLimit } from "../../llama/memory";
import type { Model } from "../../llama/model";
import { cellsThatFit, hostBytes, poolNeeds } from "../../llama/pool-size";
import { promisedBytes } from "./common-budget";

/** The default window is the model's own, within these bounds. Only a lack of memory takes it below `usual`. */
export const WINDOW = { least: 512, usual: 4096, most: 32_768 };
/** llama.cpp keeps some bytes for every cell, used or not. */
const MOST_DEFAULT_CELLS = 2 ** 20;
/** Of the free memory. A smaller share is tried if the system refuses the one before. */
const SHARES = [1 / 2, 1 / 8, 0];

export type PoolPlan = { contextSize: number; poolSize: number };
type Wishes = Partial<PoolPlan> & { parallel: number };

/** The windows and pools to try, best first. A cell on the CPU takes memory only once it is used. */
export function planPools(model: Model, wishes: Wishes, contextFor: (poolSize: number) => ContextOptions): PoolPlan[] {
  const trained = model.info.trainedContextSize;
  if (wishes.contextSize !== undefined) expectInteger(wishes.contextSize, "contextSize", 8, trained);
  const limit = memoryLimit() - process.memoryUsage.rss();
  const free = freeMemory() - promisedBytes() - (model.mapped ? model.info.bytes : 0);
  const bytesOf = (poolSize: number): number => hostBytes(poolNeeds(model, contextFor(poolSize)));
  const fitting = cellsThatFit(model, contextFor, free);
  const planFor = (share: number): PoolPlan => {
    const cells = wishes.poolSize ?? Math.min(fitting(share), MOST_DEFAULT_CELLS);
    const tooLarge = (size: number): boolean => size > cells && (size > WINDOW.usual || bytesOf(size) > limit / 2);
    // Powers of two, so that a little more or less free memory seldom changes the window.
    let window = Math.min(trained, WINDOW.most, wishes.poolSize ?? Infinity);
    while (window > WINDOW.least && tooLarge(window)) window = 2 ** Math.ceil(Math.log2(window) - 1);
    const { contextSize = window } = wishes;
    const poolSize = wishes.poolSize ?? Math.max(contextSize, Math.min(cells, contextSize * wishes.parallel));
    return { contextSize, poolSize: expectInteger(poolSize, "poolSize", contextSize) };
  };
  const plans = [...new Map(SHARES.map(planFor).map((plan) => [plan.poolSize, plan])).values()];
  const [{ poolSize }] = plans as [PoolPlan];
  const bytes = bytesOf(poolSize);
  if (bytes <= limit) return plans;
  const need = `A KV pool of ${poolSize} tokens takes ${gigabytes(bytes)}, and only ${gigabytes(limit)} is left beside the model`;
  throw new KvchatError("OUT_OF_MEMORY", `${need}. Lower contextSize or poolSize, or pass kvType: "q8_0".`);
}

function gigabytes(bytes: number): string {
  return `${(Math.max(0, bytes) / 1e9).toFixed(1)} GB`;
}
