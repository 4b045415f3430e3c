const MAX_DELAY_MS = 2 ** 31 - 1;
const MAX_GRAIN_MS = 600_000;

/** When to look for what was last used at `usedAt`. It is up to 5% or ten minutes late, so that one look finds many. */
export function sweepTime(usedAt: number, ttlMs: number): number {
  const grain = Math.min(MAX_GRAIN_MS, Math.ceil(ttlMs / 20));
  return (Math.floor((usedAt + ttlMs) / grain) + 1) * grain;
}

/** Rings once, at the earliest time that it was set for, or sooner if that is weeks away. It never holds the process open. */
export class Alarm {
  #at = Infinity;
  #timer: NodeJS.Timeout | undefined;

  constructor(private readonly ring: () => unknown) {}

  /** In milliseconds since 1970. */
  set(at: number = Infinity): void {
    if (at >= this.#at) return;
    this.clear();
    this.#at = at;
    const ring = (): void => {
      this.clear();
      this.ring();
    };
    this.#timer = setTimeout(ring, Math.max(1, Math.min(at - Date.now(), MAX_DELAY_MS))).unref();
  }

  clear(): void {
    clearTimeout(this.#timer);
    this.#at = Infinity;
  }
}
