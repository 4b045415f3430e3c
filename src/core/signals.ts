import { setMaxListeners } from "node:events";
import { KvchatError } from "./errors";
import { defer } from "./lifetime";

/** How long an abort waits for what should still finish, such as storing the reply as far as it got. */
const GRACE_MS = 500;

/** For a wait that may take that long and no longer. */
export const ONLY_GRACE = AbortSignal.abort();

type MaybeSignal = AbortSignal | undefined;

/** A signal gets one listener of ours, however many turns share it, since Node warns at the eleventh. */
const listeners = new WeakMap<AbortSignal, Set<() => void>>();

/** Calls `listener` when `signal` is or becomes aborted. The result stops listening. */
export function onAbort(signal: MaybeSignal, listener: () => void): () => void {
  if (signal?.aborted) listener();
  if (signal === undefined || signal.aborted) return () => {};
  const own = listeners.get(signal) ?? new Set();
  if (own.size === 0) signal.addEventListener("abort", notifyListeners);
  listeners.set(signal, own.add(listener));
  return () => {
    if (own.delete(listener) && own.size === 0) signal.removeEventListener("abort", notifyListeners);
  };
}

function notifyListeners(this: AbortSignal): void {
  for (const listener of listeners.get(this) ?? []) listener();
}

/** A controller that is also aborted with any of `signals`, until it is released. Any number may listen to it. */
export function following(...signals: MaybeSignal[]): { controller: AbortController; release(): void } {
  const controller = new AbortController();
  setMaxListeners(0, controller.signal);
  const stops = signals.map((signal) => onAbort(signal, () => controller.abort(signal?.reason)));
  return { controller, release: () => stops.forEach((stopListening) => void stopListening()) };
}

/** Runs `work` with one signal that stands for all of `signals`. */
export async function withSignals<T>(signals: MaybeSignal[], work: (signal: AbortSignal) => Promise<T>): Promise<T> {
  const { controller, release } = following(...signals);
  try {
    return await work(controller.signal);
  } finally {
    release();
  }
}

/** Rejects with the signal's reason as soon as it is aborted, whether or not `work` heeds it. */
export async function untilAborted<T>(signal: MaybeSignal, work: () => T | Promise<T>): Promise<T> {
  signal?.throwIfAborted();
  const aborted = defer<never>();
  return Promise.race([work(), aborted.promise]).finally(onAbort(signal, () => aborted.reject(signal?.reason)));
}

/** Lets `work` finish for a moment after an abort. Then it rejects with `ABORTED`, or `DISPOSED` if that was the cause. */
export function withGrace<T>(signal: MaybeSignal, awaited: string, work: Promise<T>): Promise<T> {
  if (signal === undefined) return work;
  const late = defer<never>();
  let timer: NodeJS.Timeout | undefined;
  const stopListening = onAbort(signal, () => {
    timer = setTimeout(() => late.reject(abortError(signal, awaited)), GRACE_MS);
  });
  return Promise.race([work, late.promise]).finally(() => {
    stopListening();
    clearTimeout(timer);
  });
}

function abortError({ reason }: AbortSignal, awaited: string): KvchatError {
  if (reason instanceof KvchatError && reason.code === "DISPOSED") return reason;
  return new KvchatError("ABORTED", `The call was aborted while it waited for ${awaited}`, { cause: reason });
}
