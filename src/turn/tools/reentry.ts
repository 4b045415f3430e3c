import { AsyncLocalStorage } from "node:async_hooks";
import { KvchatError } from "../../core/errors";

type Wait = { readonly conversation: string };

const callers = new AsyncLocalStorage<readonly Wait[]>();
const waits = new Set<Wait>();

/** Runs tool handlers that `conversation` waits for. */
export async function asHandlersOf<T>(conversation: string, handlers: () => Promise<T>): Promise<T> {
  const wait = { conversation };
  waits.add(wait);
  try {
    return await callers.run([...(callers.getStore() ?? []), wait], handlers);
  } finally {
    waits.delete(wait);
    // Tracking slows every promise in the process.
    if (waits.size === 0) callers.disable();
  }
}

/** A handler that waited for its own conversation would wait for ever. */
export function refuseFromHandler(conversation: string): void {
  if (!callers.getStore()?.some((wait) => wait.conversation === conversation && waits.has(wait))) return;
  const advice = "It may set `state`, which is saved with the turn";
  throw new KvchatError("BUSY", `A tool handler cannot call the conversation that is waiting for it. ${advice}.`);
}
