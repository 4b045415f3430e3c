import { setImmediate } from "node:timers/promises";

const SLICE_MS = 4;

/** Thrown past a limit. Limits count steps, not time, so a schema gets the same grammar on any machine. */
export class TooComplex extends Error {}

/** Bounds a piece of work, and shares the event loop while it runs. */
export class Effort {
  #left: number;
  #restedAt = performance.now();

  constructor(
    steps: number,
    private readonly signal: AbortSignal | undefined,
    private readonly whole?: Effort,
  ) {
    this.#left = steps;
  }

  /** A smaller limit, whose steps count towards this one too. */
  part(steps: number): Effort {
    return new Effort(steps, this.signal, this);
  }

  spend(steps: number = 1): void {
    this.whole?.spend(Math.min(steps, this.#left + 1));
    this.#left -= steps;
    if (this.#left < 0) throw new TooComplex();
  }

  async rest(): Promise<void> {
    if (this.whole) return this.whole.rest();
    if (performance.now() - this.#restedAt < SLICE_MS) return;
    await setImmediate();
    this.signal?.throwIfAborted();
    this.#restedAt = performance.now();
  }
}

/** Undefined if `work` is too complex. */
export async function attempt<T>(work: () => T | Promise<T>): Promise<T | undefined> {
  try {
    return await work();
  } catch (error) {
    if (error instanceof TooComplex) return undefined;
    throw error;
  }
}
