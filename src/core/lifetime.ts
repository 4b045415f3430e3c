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

/** Promise.withResolvers, which Node 20 lacks. */
export function defer<T = void>(): PromiseWithResolvers<T> {
  const deferred = {} as PromiseWithResolvers<T>;
  deferred.promise = new Promise((resolve, reject) => Object.assign(deferred, { resolve, reject }));
  return deferred;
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
