import { setImmediate, setTimeout } from "node:timers/promises";
import { KvchatError } from "../core/errors";
import { keepAlive, type Pending, settled } from "../core/lifetime";
import { following } from "../core/signals";

/** Long enough for a program that sends its next turn at once to cancel an idle task unstarted. */
const IDLE_DELAY_MS = 2;
/** A turn or task that computes nothing for this long may be waiting for the application's code, which may never answer. */
const PATIENCE_MS = 20;

/** What every engine does about its turns in flight, its idle work and its end. */
export abstract class BaseEngine implements AsyncDisposable {
  protected readonly turns = new Set<Promise<unknown>>();
  protected readonly closing = following().controller;
  #idleTasks: { run: () => Promise<void>; signal: AbortSignal }[] = [];
  readonly #startedTasks = new Set<Promise<unknown>>();
  #idleLoop: Promise<void> | undefined;
  #disturbed = false;
  #disposal: Promise<void> | undefined;

  constructor(
    readonly contextSize: number,
    /** Older idle tasks are dropped: their conversations have left the cache anyway. */
    private readonly maxIdleTasks: number,
  ) {}

  /** The engine's own work under way. Idle tasks wait for `computing`, but not for `writing`. */
  protected abstract work(): { computing?: Pending; writing?: Pending };
  protected abstract release(): Promise<void>;

  get disposal(): AbortSignal {
    return this.closing.signal;
  }

  whenIdle(run: () => Promise<void>, signal: AbortSignal): void {
    if (this.closing.signal.aborted) return;
    const wanted = this.#idleTasks.filter((task) => !task.signal.aborted);
    this.#idleTasks = [...wanted, { run, signal }].slice(-this.maxIdleTasks);
    this.#idleLoop ??= this.#runIdleTasks();
  }

  idle(): Promise<void> {
    const ahead = (): Pending[] => [this.#idleLoop, ...this.#startedTasks];
    return keepAlive(settled(() => [...this.turns, this.work().computing, this.work().writing, ...ahead()]));
  }

  /** Fails unfinished turns with `DISPOSED`. A local engine then finishes writing segments, and frees its model. */
  dispose(): Promise<void> {
    this.#idleTasks = [];
    this.closing.abort(new KvchatError("DISPOSED", "The engine was disposed"));
    this.#disposal ??= this.release();
    return this.#disposal;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }

  protected track<T>(turn: Promise<T>): Promise<T> {
    this.turns.add(turn);
    return turn.finally(() => this.turns.delete(turn));
  }

  /** Throws after `dispose`. Otherwise a request is on its way, so the engine is not as quiet as it looks. */
  protected noteRequest(): void {
    this.closing.signal.throwIfAborted();
    this.#disturbed = true;
  }

  /** Starts them one by one, while the engine is quiet. It never holds the process open. */
  async #runIdleTasks(): Promise<void> {
    do {
      await settled(() => [this.work().computing]);
      // A turn ends a moment after its last step.
      if (this.turns.size > 0) await setImmediate();
      this.#disturbed = false;
      await setTimeout(this.turns.size > 0 ? PATIENCE_MS : IDLE_DELAY_MS, undefined, { ref: false });
      if (this.#disturbed || this.work().computing) continue;
      const task = this.#idleTasks.shift();
      if (!task || task.signal.aborted) continue;
      // Work done ahead is optional: the turn that needs it does it again, and reports any error.
      const started: Promise<unknown> = Promise.allSettled([task.run()]).then(() => this.#startedTasks.delete(started));
      this.#startedTasks.add(started);
      await Promise.race([started, setTimeout(PATIENCE_MS, undefined, { ref: false })]);
    } while (this.#idleTasks.length > 0);
    this.#idleLoop = undefined;
  }
}
