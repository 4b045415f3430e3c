import { commonLength } from "../prompt/prompt";

/** Below this, evaluating exactly is cheaper than rotating every key in the pool. */
const MIN_MOVED = 32;

/** Drop `dropped` tokens at `at`, and move the `moved` tokens after them into the gap. */
export interface Shift {
  at: number;
  dropped: number;
  moved: number;
}

/** Finds how `wanted` is `held` with a stretch cut out at `at`, where the two part. */
export function planShift(held: Int32Array, wanted: Int32Array, at: number): Shift | undefined {
  let best: Shift | undefined;
  for (let from = at + 1; held.length - from > (best?.moved ?? MIN_MOVED); from++) {
    const moved = commonLength(held, wanted, Infinity, from, at);
    if (moved > (best?.moved ?? MIN_MOVED)) best = { at, dropped: from - at, moved };
  }
  return best;
}
