// What the engines of one process must know of each other's memory.
import { onAbort } from "../../core/signals";
import { WeakList } from "../../core/weak-list";
import type { RamTier } from "../../kv/ram-tier";
import { memoryLimit } from "../../llama/memory";

const tiers = new WeakList<RamTier>();
const disposed = new WeakSet<RamTier>();
const engines = new WeakList<{ readonly promisedBytes: number }>();

/** Engines without a budget of their own divide one, so that loading more of them takes no more memory for caching. */
export function shareCommonBudget(tier: RamTier, disposal: AbortSignal): void {
  tiers.add(tier);
  divide();
  onAbort(disposal, () => {
    disposed.add(tier);
    divide();
  });
}

export function notePromise(engine: { readonly promisedBytes: number }): void {
  engines.add(engine);
}

/** What the pools of other engines may yet grow by. The system still counts it as free. */
export function promisedBytes(): number {
  return engines.items().reduce((sum, engine) => sum + engine.promisedBytes, 0);
}

function divide(): void {
  const sharing = [...tiers.items()].filter((tier) => !disposed.has(tier));
  for (const tier of sharing) tier.budget = Math.floor(Math.min(2 ** 31, memoryLimit() / 8) / sharing.length);
}
