import { is, type Options, optional, readOptions } from "../core/checks";
import { nextItems, readListOptions, toPage } from "./paging";
import { expiry, keyText, parseRecords } from "./rows";
import { type Store, type StoreKey, type StoreOptions, storeOptions } from "./store";

interface Log extends StoreKey {
  rows: { version: string; data: string }[];
  updatedAt: number;
  bytes: number;
}

const memoryOptions = {
  ...storeOptions,
  /** Past this size the conversations written longest ago are deleted. Default: no limit. */
  maxBytes: optional(is.amount(1)),
};
export interface MemoryStoreOptions extends StoreOptions, Options<typeof memoryOptions> {}

/** Conversations that last as long as the process. */
export function memoryStore(options: MemoryStoreOptions = {}): Store {
  const { ttlMs, maxBytes = Infinity } = readOptions(memoryOptions, options, "memoryStore's options");
  const oldest = expiry(ttlMs);
  let totalBytes = 0;
  /** In the order of their last writes. */
  const logs = new Map<string, Log>();
  const nameOf = ({ owner, id }: StoreKey): string => keyText(owner) + keyText(id);
  const remove = (name: string): boolean => {
    totalBytes -= logs.get(name)?.bytes ?? 0;
    return logs.delete(name);
  };
  const unexpired = (): Map<string, Log> => {
    for (const [name, { updatedAt }] of logs) {
      if (updatedAt >= oldest() && totalBytes <= maxBytes) break;
      remove(name);
    }
    return logs;
  };
  return {
    async append(key, previous, { version, data }) {
      const { rows = [], bytes: before = 0 } = unexpired().get(nameOf(key)) ?? {};
      if ((rows.at(-1)?.version ?? null) !== previous) return false;
      const text = JSON.stringify(data);
      rows.push({ version, data: text });
      const bytes = before + Buffer.byteLength(text);
      remove(nameOf(key));
      logs.set(nameOf(key), { ...key, rows, bytes, updatedAt: Date.now() });
      totalBytes += bytes;
      return true;
    },
    read: (key) => parseRecords(unexpired().get(nameOf(key))?.rows.slice() ?? []),
    async list(paging) {
      const { owner, limit, before } = readListOptions(paging);
      const own = [...unexpired().values()].filter((log) => log.owner === owner);
      const items = own.map(({ id, updatedAt }) => ({ id, updatedAt, tieBreak: keyText(id) }));
      return toPage(nextItems(items, before, limit), limit);
    },
    delete: async (key) => unexpired().has(nameOf(key)) && remove(nameOf(key)),
  };
}
