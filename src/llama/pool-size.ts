import type { PoolNeed } from "../../binding/addon";
import { addon } from "../../binding/load";
import { type ContextOptions, readContextOptions } from "./context-options";
import type { Model } from "./model";

/** From about this size on, a pool grows by the same amount with each cell: sliding-window layers have stopped growing. */
const LARGE_POOL = 8192;

/** What the KV cache of such a context takes when it is full, in the CPU's memory and on each device. */
export function poolNeeds(model: Model, options: ContextOptions): PoolNeed[] {
  return addon().poolMeasure(model.handle, readContextOptions(options));
}

export function hostBytes(needs: readonly PoolNeed[]): number {
  return needs.reduce((sum, { bytes, freeOnDevice }) => sum + (freeOnDevice === undefined ? bytes : 0), 0);
}

/** What one more cell takes. */
export function cellBytes(model: Model, kvType: ContextOptions["kvType"]): number {
  return growthOf(model, (size) => ({ size, kvType })).reduce((sum, { perCell }) => sum + perCell, 0);
}

/** Returns a function that gives how many cells fit in a share of what is free, on the CPU and on every device. */
export function cellsThatFit(
  model: Model,
  contextFor: (cells: number) => ContextOptions,
  freeOnHost: number,
): (share: number) => number {
  const growing = growthOf(model, contextFor).filter(({ perCell }) => perCell > 0);
  return (share) => {
    const each = growing.map(
      ({ bytes, perCell, freeOnDevice = freeOnHost }) => (share * freeOnDevice - bytes) / perCell,
    );
    return Math.floor(LARGE_POOL + Math.min(...each));
  };
}

function growthOf(model: Model, contextFor: (cells: number) => ContextOptions): (PoolNeed & { perCell: number })[] {
  const doubled = poolNeeds(model, contextFor(2 * LARGE_POOL));
  const grow = (need: PoolNeed, index: number): number => ((doubled[index] ?? need).bytes - need.bytes) / LARGE_POOL;
  return poolNeeds(model, contextFor(LARGE_POOL)).map((need, index) => ({ ...need, perCell: grow(need, index) }));
}
