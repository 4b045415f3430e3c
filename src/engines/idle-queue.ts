import { setTimeout } from "node:timers/promises";

/** Long enough for a program that sends its next turn at once to cancel the task unstarted. */
const DELAY_MS = 2;

/** Runs tasks one at a time while the engine is quiet. It never holds the process open. */
export class IdleQueue {
  #tasks: { run: () => Promise<void>; signal: AbortSignal }[] = [];
  #loop: Promise<void> | undefined;
  #disturbed = false;

  constructor(
    /** Older tasks are dropped: their conversations have left the cache anyway. */
    private readonly limit: number,
    private readonly untilQuiet: () => Promise<void>,
  ) {}

  get running(): boolean {
    return this.#loop !== undefined;
  }

  add(run: () => Promise<void>, signal: AbortSignal): void {
    this.#tasks = [...this.#tasks.filter((task) => !task.signal.aborted), { run, signal }].slice(-this.limit);
    this.#loop ??= this.#runLoop();
  }

  /** A request is on its way, so the engine is not as quiet as it looks. */
  disturb(): void {
    this.#disturbed = true;
  }

  clear(): void {
    this.#tasks = [];
  }

  async drained(): Promise<void> {
    while (this.#loop) await this.#loop;
  }

  async #runLoop(): Promise<void> {
    do {
      await this.untilQuiet();
      this.#disturbed = false;
      await setTimeout(DELAY_MS, undefined, { ref: false });
      if (this.#disturbed) continue;
      const task = this.#tasks.shift();
      // Work done ahead is optional: the turn that needs it does it again, and reports any error.
      if (task && !task.signal.aborted) await task.run().catch(() => {});
    } while (this.#tasks.length > 0);
    this.#loop = undefined;
  }
}
