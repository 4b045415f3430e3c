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

const SLICE_MS = 1;
/** All long loops share one slice, so that one after another they hold the event loop no longer than one does. */
let sliceStart: number | undefined;

/** For long loops: await this in each round, and the event loop gets a turn every millisecond or so. */
export function breathe(): Promise<void> | undefined {
  if (sliceStart === undefined) beginSlice();
  else if (performance.now() - sliceStart >= SLICE_MS) return setImmediate().then(beginSlice);
  return undefined;
}

function beginSlice(): void {
  if (sliceStart !== undefined) return;
  sliceStart = performance.now();
  void setImmediate().then(() => {
    sliceStart = undefined;
  });
}
