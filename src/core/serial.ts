import { defer, type Pending } from "./lifetime";
import { withGrace } from "./signals";

/** Runs tasks one after another. A task starts at once, in the caller's tick, when none is pending. */
export class Serial {
  /** The tasks that are running or waiting. */
  size = 0;
  tail: Pending;

  constructor(private readonly onEmpty?: () => void) {}

  /** A task that is still waiting shortly after `signal` is aborted never runs. */
  run<T>(task: () => Promise<T>, signal?: AbortSignal): Promise<T> {
    const previous = this.tail;
    const { promise: tail, resolve } = defer();
    this.tail = tail;
    this.size++;
    const leave = (): void => {
      resolve();
      if (--this.size > 0) return;
      this.tail = undefined;
      this.onEmpty?.();
    };
    if (previous === undefined) return task().finally(leave);
    const giveUp = (error: unknown): never => {
      previous.then(leave);
      throw error;
    };
    return withGrace(signal, "an earlier call", previous).then(() => task().finally(leave), giveUp);
  }
}

/** A `Serial` for each key that has tasks. */
export class Serials<Key> {
  readonly #busy = new Map<Key, Serial>();

  tailOf(key: Key): Pending {
    return this.#busy.get(key)?.tail;
  }

  run<T>(key: Key, task: () => Promise<T>, signal?: AbortSignal): Promise<T> {
    const serial = this.#busy.get(key) ?? new Serial(() => this.#busy.delete(key));
    this.#busy.set(key, serial);
    return serial.run(task, signal);
  }
}
