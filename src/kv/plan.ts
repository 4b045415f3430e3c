import type { Checkpoint } from "../core/saved-kv";
import { commonLength } from "../prompt/prompt";
import type { Sequence } from "./cells";
import type { Memory } from "./memory";
import type { StoredPath } from "./ram-tier";

/** What one live sequence holds of the wanted tokens, and whether it can go on from there. */
export type LiveMatch = { sequence: Sequence; common: number; canResume: boolean };

export interface Plan {
  /** The tokens that need no evaluation. */
  length: number;
  /** The live sequence that supplies the first `liveLength` of them; the RAM tier has the rest. */
  source: Sequence | undefined;
  liveLength: number;
  /** Given if the layers that cannot rewind must come from it. */
  checkpoint?: Checkpoint;
}

/** Chooses the longest exact prefix to resume from. */
export function planReuse(
  { needsCheckpoints, isDivisible }: Memory,
  live: readonly LiveMatch[],
  stored: StoredPath,
): Plan {
  const direct = longest(live, ({ common, canResume }) => (canResume ? common : 0));
  const checkpoint = needsCheckpoints ? stored.checkpoint : undefined;
  const length = needsCheckpoints ? (checkpoint?.length ?? 0) : stored.length;
  if (direct.liveLength >= length) return { ...direct, length: direct.liveLength };
  return { ...longest(isDivisible ? live : [], ({ common }) => Math.min(common, length)), length, checkpoint };
}

function longest(live: readonly LiveMatch[], usable: (match: LiveMatch) => number): Omit<Plan, "length"> {
  const liveLength = Math.max(0, ...live.map(usable));
  return { liveLength, source: live.find((match) => liveLength > 0 && usable(match) === liveLength)?.sequence };
}

/** Below this, evaluating exactly is cheaper than rotating every key in the pool. */
const MIN_MOVED = 32;

/** Drop `dropped` tokens at `at`, and move the `moved` tokens after them into the gap. */
export type Shift = { at: number; dropped: number; moved: number };

/** Finds how `wanted` is `held` with a stretch cut out at `at`, where the two part. */
export function planShift(held: Int32Array, wanted: Int32Array, at: number): Shift | undefined {
  let best: Shift | undefined;
  for (let from = at + 1; held.length - from > (best?.moved ?? MIN_MOVED); from++) {
    const moved = commonLength(held, wanted, Infinity, from, at);
    if (moved > (best?.moved ?? MIN_MOVED)) best = { at, dropped: from - at, moved };
  }
  return best;
}
