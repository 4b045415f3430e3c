import { setMaxListeners } from "node:events";
import { setImmediate } from "node:timers/promises";

/** Idle work never holds the process open, so whoever waits for it must. */
export function keepAlive<T>(work: Promise<T>): Promise<T> {
  const timer = setInterval(() => {}, 2 ** 30);
  return work.finally(() => clearInterval(timer));
}

/** Work under way, if there is any. */
export type Pending = Promise<unknown> | undefined;

/** Resolves once `pending` gives nothing, however much more work starts meanwhile. */
export async function settled(pending: () => readonly Pending[]): Promise<void> {
  while (pending().some(Boolean)) await Promise.allSettled(pending());
}

/** Calls `listener` when `signal` is or becomes aborted. The result stops listening. */
export function onAbort(signal: AbortSignal | undefined, listener: () => void): () => void {
  if (signal?.aborted) listener();
  else signal?.addEventListener("abort", listener, { once: true });
  return () => signal?.removeEventListener("abort", listener);
}

/** A controller that is also aborted with any of `signals`, until it is released. Any number may listen to it. */
export function following(...signals: (AbortSignal | undefined)[]): { controller: AbortController; release(): void } {
  const controller = new AbortController();
  setMaxListeners(0, controller.signal);
  const listeners = signals.map((signal) => onAbort(signal, () => controller.abort()));
  return { controller, release: () => listeners.forEach((stopListening) => void stopListening()) };
}

/** Rejects with the signal's reason as soon as it is aborted, whether or not `work` heeds it. */
export async function untilAborted<T>(signal: AbortSignal | undefined, work: () => Promise<T>): Promise<T> {
  signal?.throwIfAborted();
  const aborted = defer<never>();
  return Promise.race([work(), aborted.promise]).finally(onAbort(signal, () => aborted.reject(signal?.reason)));
}

/** Promise.withResolvers, which Node 20 lacks. */
export function defer<T = void>(): PromiseWithResolvers<T> {
  const deferred = {} as PromiseWithResolvers<T>;
  deferred.promise = new Promise((resolve, reject) => Object.assign(deferred, { resolve, reject }));
  return deferred;
}

/** Runs tasks one after another. A task starts at once, in the caller's tick, when none is pending. */
export class Serial {
  /** The tasks that are running or waiting. */
  size = 0;
  tail: Pending;

  run<T>(task: () => Promise<T>): Promise<T> {
    const previous = this.tail;
    const { promise: tail, resolve } = defer();
    this.tail = tail;
    this.size++;
    return (previous ? previous.then(task) : task()).finally(() => {
      if (--this.size === 0) this.tail = undefined;
      resolve();
    });
  }
}

const SLICE_MS = 4;

/** For long loops: await the result in each round, and the event loop gets a turn every few milliseconds. */
export function breather(): () => Promise<void> | undefined {
  let sliceStart = performance.now();
  return () => {
    if (performance.now() - sliceStart < SLICE_MS) return undefined;
    return setImmediate().then(() => {
      sliceStart = performance.now();
    });
  };
}
