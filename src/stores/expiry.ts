import { Alarm, sweepTime } from "../core/alarm";

/** Returns a function giving the time of the oldest write that has not expired. */
export function expiry(ttlMs: number | undefined): () => number {
  return () => (ttlMs === undefined ? 0 : Date.now() - ttlMs);
}

/** Deletes the expired logs, and returns when the oldest of the others was written. */
type Sweep = () => Promise<number | undefined>;

const sweepers = new WeakMap<object, Map<string, () => void>>();

/**
 * Expired text must go even if nobody asks for it again. Call the result whenever the store is used. Stores that are
 * made anew for each request share one sweeper, which is known by its `client` and `name`.
 */
export function sweeper(client: object, name: string, ttlMs: number | undefined, sweep: Sweep): () => void {
  if (ttlMs === undefined) return () => {};
  const known = sweepers.get(client) ?? new Map<string, () => void>();
  const key = `${ttlMs} ${name}`;
  const onUse = known.get(key) ?? startSweeping(ttlMs, sweep);
  sweepers.set(client, known.set(key, onUse));
  return onUse;
}

function startSweeping(ttlMs: number, sweep: Sweep): () => void {
  // After a failure, as when the client was closed, sweeping waits for the store's next use.
  let isOverdue = true;
  const alarm: Alarm = new Alarm(async () => {
    try {
      isOverdue = false;
      const oldest = await sweep();
      if (oldest !== undefined) alarm.set(sweepTime(oldest, ttlMs));
    } catch {
      isOverdue = true;
    }
  });
  return () => alarm.set(isOverdue ? Date.now() : sweepTime(Date.now(), ttlMs));
}
