import { defer } from "../lifetime";

/** Long enough for a program that sends its next turn at once to cancel the task unstarted. */
const DELAY_MS = 2;

/** Runs tasks one at a time while the engine is quiet. It never holds the process open. */
export class IdleQueue {
  #tasks: { run: () => Promise<void>; signal: AbortSignal }[] = [];
  #loop: Promise<void> | undefined;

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

  clear(): void {
    this.#tasks = [];
  }

  async drained(): Promise<void> {
    while (this.#loop) await this.#loop;
  }

  async #runLoop(): Promise<void> {
    do {
      await this.untilQuiet();
      const { promise, resolve } = defer();
      setTimeout(resolve, DELAY_MS).unref();
      await promise;
      await this.untilQuiet();
      const task = this.#tasks.shift();
      // Work done ahead is optional: the turn that needs it does it again, and reports any error.
      if (task && !task.signal.aborted) await task.run().catch(() => {});
    } while (this.#tasks.length > 0);
    this.#loop = undefined;
  }
}
