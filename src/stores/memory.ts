import { is, type Options, optional, readOptions } from "../core/checks";
import { expiry, sweeper } from "./expiry";
import { nextItems, readListOptions, toPage } from "./paging";
import { keyText, parseRecords } from "./rows";
import { type Store, type StoredRecord, type StoreKey, type StoreOptions, storeOptions } from "./store";

interface Log extends StoreKey {
  rows: { version: string; data: string }[];
  updatedAt: number;
  bytes: number;
  title: string | undefined;
}

/** One owner's logs, by id, in the order of their last writes. */
type Shelf = { logs: Map<string, Log>; bytes: number };

const memoryOptions = {
  ...storeOptions,
  /** Past this size, the owner with the most loses the conversations written longest ago. Default: no limit. */
  maxBytes: optional(is.amount(1)),
};
export interface MemoryStoreOptions extends StoreOptions, Options<typeof memoryOptions> {}

/** Conversations that last as long as the process. */
export function memoryStore(options: MemoryStoreOptions = {}): Store {
  const { ttlMs, maxBytes = Infinity } = readOptions(memoryOptions, options, "memoryStore's options");
  const oldest = expiry(ttlMs);
  const shelves = new Map<string | undefined, Shelf>();
  const byAge = new Set<Log>();
  let totalBytes = 0;

  function remove(log: Log | undefined): boolean {
    const shelf = log && shelves.get(log.owner);
    if (!log || !shelf) return false;
    shelf.logs.delete(log.id);
    shelf.bytes -= log.bytes;
    totalBytes -= log.bytes;
    if (shelf.logs.size === 0) shelves.delete(log.owner);
    return byAge.delete(log);
  }

  function add(log: Log): void {
    const shelf = shelves.get(log.owner) ?? { logs: new Map(), bytes: 0 };
    shelves.set(log.owner, shelf);
    shelf.logs.set(log.id, log);
    shelf.bytes += log.bytes;
    totalBytes += log.bytes;
    byAge.add(log);
    while (totalBytes > maxBytes) {
      const [first] = [...shelves.values()].reduce((a, b) => (b.bytes > a.bytes ? b : a)).logs.values();
      remove(first);
    }
  }

  /** Returns when the oldest log that is left was written. */
  function removeExpired(): number | undefined {
    for (const log of byAge) {
      if (log.updatedAt >= oldest()) return log.updatedAt;
      remove(log);
    }
    return undefined;
  }

  function logsOf(owner: string | undefined): Map<string, Log> | undefined {
    removeExpired();
    return shelves.get(owner)?.logs;
  }

  const find = ({ owner, id }: StoreKey): Log | undefined => logsOf(owner)?.get(id);
  const onUse = sweeper(shelves, "", ttlMs, async () => removeExpired());

  function write(key: StoreKey, previous: string | null, record: StoredRecord, replaces: boolean): boolean {
    const { version, data } = record;
    const log = find(key);
    if ((log?.rows.at(-1)?.version ?? null) !== previous) return false;
    const text = JSON.stringify(data);
    const { rows = [], bytes = 0, title = undefined } = replaces ? {} : (log ?? {});
    remove(log);
    rows.push({ version, data: text });
    add({
      id: key.id,
      owner: key.owner,
      title: record.title ?? title,
      rows,
      bytes: bytes + Buffer.byteLength(text),
      updatedAt: Date.now(),
    });
    onUse();
    return true;
  }

  return {
    ttlMs,
    append: async (key, previous, record) => write(key, previous, record, false),
    replace: async (key, previous, record) => write(key, previous, record, true),
    isLatest: async (key, version) => find(key)?.rows.at(-1)?.version === version,
    read: (key) => parseRecords(find(key)?.rows.slice() ?? []),
    async list(paging) {
      const { owner, limit, before } = readListOptions(paging);
      const own = logsOf(owner)?.values() ?? [];
      const items = Array.from(own, ({ id, updatedAt, title }) => ({ id, updatedAt, title, tieBreak: keyText(id) }));
      return toPage(nextItems(items, before, limit), limit);
    },
    delete: async (key) => remove(find(key)),
  };
}
