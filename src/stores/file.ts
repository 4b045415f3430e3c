import { stat } from "node:fs/promises";
import { join, resolve } from "node:path";
import { expectString, readOptions } from "../core/checks";
import { digest } from "../core/digest";
import { ifMissing, namesIn } from "../core/files";
import { expiry, sweeper } from "./expiry";
import { LogFile } from "./log-file";
import { nextItems, type Position, readListOptions, toPage } from "./paging";
import { keyText } from "./rows";
import { type Store, type StoreKey, type StoreOptions, storeOptions } from "./store";
import { readTitle, removeLog, writeTitle } from "./title-file";

const OWNER_FOLDER = /^[0-9a-f]{32}$/;
const LOG_NAME = /^[0-9a-f]{32}\.jsonl$/;
const STAT_BATCH = 64;

/** Conversations as JSON Lines files. Processes on one machine may share the folder. */
export function fileStore(folder: string, options: StoreOptions = {}): Store {
  const root = resolve(expectString(folder, "fileStore's folder"));
  const { ttlMs } = readOptions(storeOptions, options, "fileStore's options");
  const oldest = expiry(ttlMs);
  const staging = join(root, "staged");
  const folderOf = (owner: string | undefined): string => join(root, digest(keyText(owner)));
  const logAt = (path: string): LogFile => new LogFile(path, staging);
  const logOf = ({ owner, id }: StoreKey): LogFile => logAt(join(folderOf(owner), `${digest(keyText(id))}.jsonl`));

  /** When the file was last written, if it exists. An expired one is deleted. */
  async function liveTime(path: string): Promise<number | undefined> {
    const info = await stat(path).catch(ifMissing);
    if (info && info.mtimeMs < oldest()) return void (await removeLog(path));
    return info && Math.floor(info.mtimeMs);
  }

  const exists = async (key: StoreKey): Promise<boolean> => (await liveTime(logOf(key).path)) !== undefined;

  async function filesIn(path: string, pattern: RegExp = LOG_NAME): Promise<Position[]> {
    const names = (await namesIn(path)).filter((name) => pattern.test(name));
    const files: Position[] = [];
    for (let first = 0; first < names.length; first += STAT_BATCH) {
      const describe = async (tieBreak: string): Promise<void> => {
        const updatedAt = await liveTime(join(path, tieBreak));
        if (updatedAt !== undefined) files.push({ updatedAt, tieBreak });
      };
      await Promise.all(names.slice(first, first + STAT_BATCH).map(describe));
    }
    return files;
  }

  const onUse = sweeper(fileStore, root, ttlMs, async () => {
    let first = Infinity;
    for (const name of await namesIn(root)) {
      const files = name === "staged" ? await filesIn(staging, /^[0-9a-f-]{98}$/) : [];
      for (const { updatedAt } of OWNER_FOLDER.test(name) ? await filesIn(join(root, name)) : files)
        first = Math.min(first, updatedAt);
    }
    return first < Infinity ? first : undefined;
  });
  onUse();

  return {
    ttlMs,
    async append(key, previous, record) {
      if ((await exists(key)) === (previous === null)) return false;
      const log = logOf(key);
      const { version, data } = record;
      const isWritten = await (previous === null
        ? log.create(key, record)
        : log.append({ version, previous, data })
      ).finally(onUse);
      if (isWritten && record.title !== undefined) await writeTitle(log.path, record.title);
      return isWritten;
    },
    async replace(key, previous, record) {
      const isWritten = (await exists(key)) && (await logOf(key).replace(key, previous, record));
      if (isWritten) await writeTitle(logOf(key).path, record.title ?? "");
      return isWritten;
    },
    isLatest: async (key, version) => (ttlMs === undefined || (await exists(key))) && logOf(key).isLatest(version),
    read: async (key) => ((await exists(key)) ? logOf(key).read() : []),

    async list(paging) {
      const { owner, limit, before } = readListOptions(paging);
      const items = [];
      for (const log of nextItems(await filesIn(folderOf(owner)), before, Infinity)) {
        const path = join(folderOf(owner), log.tieBreak);
        // One damaged or just deleted file must not hide the others.
        const [header, title] = await Promise.all([
          logAt(path)
            .readHeader()
            .catch(() => undefined),
          readTitle(path),
        ]);
        if (header && items.push({ ...log, id: header.id, title }) > limit) break;
      }
      return toPage(items, limit);
    },

    async delete(key) {
      const existed = await exists(key);
      await writeTitle(logOf(key).path, "");
      await logOf(key).delete();
      return existed;
    },
  };
}
