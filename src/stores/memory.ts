import { expectOptions } from "../expect";
import { nextItems, readListOptions, toPage } from "./paging";
import { expiry, keyText, parseRecords } from "./rows";
import type { Store, StoreKey, StoreOptions } from "./store";

interface Log extends StoreKey {
  rows: { version: string; data: string }[];
  updatedAt: number;
}

/** Conversations that last as long as the process. */
export function memoryStore(options: StoreOptions = {}): Store {
  const oldest = expiry(expectOptions(options, "memoryStore's options", ["ttlMs"]));
  /** In the order of their last writes. */
  const logs = new Map<string, Log>();
  const nameOf = ({ owner, id }: StoreKey): string => keyText(owner) + keyText(id);
  const unexpired = (): Map<string, Log> => {
    for (const [name, { updatedAt }] of logs) {
      if (updatedAt >= oldest()) break;
      logs.delete(name);
    }
    return logs;
  };
  return {
    async append(key, previous, { version, data }) {
      const rows = unexpired().get(nameOf(key))?.rows ?? [];
      if ((rows.at(-1)?.version ?? null) !== previous) return false;
      rows.push({ version, data: JSON.stringify(data) });
      logs.delete(nameOf(key));
      logs.set(nameOf(key), { ...key, rows, updatedAt: Date.now() });
      return true;
    },
    read: (key) => parseRecords(unexpired().get(nameOf(key))?.rows.slice() ?? []),
    async list(listOptions) {
      const { owner, limit, before } = readListOptions(listOptions);
      const own = [...unexpired().values()].filter((log) => log.owner === owner);
      return toPage(
        nextItems(
          own.map(({ id, updatedAt }) => ({ id, updatedAt, tieBreak: keyText(id) })),
          before,
          limit,
        ),
        limit,
      );
    },
    delete: async (key) => unexpired().delete(nameOf(key)),
  };
}
