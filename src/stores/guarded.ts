import { KvchatError, rethrowAs } from "../core/errors";
import { withGrace } from "../core/signals";
import type { Store } from "./store";

/** The same store, whose calls fail with `STORE_FAILED`, and end soon after `signal` even if the store hangs. */
export function guarded(store: Store, signal: AbortSignal | undefined): Store {
  const guard =
    <Args extends unknown[], Result>(method: (...args: Args) => Promise<Result>) =>
    async (...args: Args): Promise<Result> => {
      try {
        return await withGrace(signal, "the store", method.apply(store, args));
      } catch (cause) {
        if (cause instanceof KvchatError) throw cause;
        return rethrowAs("STORE_FAILED", "The store failed")(cause);
      }
    };
  return {
    append: guard(store.append),
    read: guard(store.read),
    list: guard(store.list),
    delete: guard(store.delete),
    replace: store.replace && guard(store.replace),
    isLatest: store.isLatest && guard(store.isLatest),
  };
}
