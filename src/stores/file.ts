import { constants } from "node:fs";
import { open, readdir, readFile, rm, stat } from "node:fs/promises";
import { join, resolve } from "node:path";
import { expectString, readOptions } from "../core/checks";
import { digest } from "../core/digest";
import { hasCode, KvchatError } from "../core/errors";
import { ifMissing, readRange, withFile, writeAll, writeAtomically } from "../core/files";
import { type Line, readLog, successorOf } from "./json-lines";
import { nextItems, type Position, readListOptions, toPage } from "./paging";
import { expiry, keyText } from "./rows";
import { type Store, type StoreKey, type StoreOptions, storeOptions } from "./store";

const FORMAT_VERSION = 1;
const LOG_NAME = /^[0-9a-f]{32}\.jsonl$/;
const HEADER_BYTES = 4096;
const STAT_BATCH = 64;
const MIN_SWEEP_INTERVAL_MS = 60_000;

/** Conversations as JSON Lines files, only ever appended to. Processes on one machine may share the folder. */
export function fileStore(folder: string, options: StoreOptions = {}): Store {
  const root = resolve(expectString(folder, "fileStore's folder"));
  const { ttlMs } = readOptions(storeOptions, options, "fileStore's options");
  const oldest = expiry(ttlMs);
  const folderOf = (owner: string | undefined): string => join(root, digest(keyText(owner)));
  const pathOf = ({ owner, id }: StoreKey): string => join(folderOf(owner), `${digest(keyText(id))}.jsonl`);
  let sweptAt = -Infinity;

  /** When the log was last written, if it exists. An expired one is deleted. */
  async function liveTime(path: string): Promise<number | undefined> {
    const info = await stat(path).catch(ifMissing);
    if (info && info.mtimeMs < oldest()) return void (await rm(path, { force: true }));
    return info && Math.floor(info.mtimeMs);
  }

  async function logsIn(ownerFolder: string): Promise<Position[]> {
    const names = ((await readdir(ownerFolder).catch(ifMissing)) ?? []).filter((name) => LOG_NAME.test(name));
    const logs: Position[] = [];
    for (let first = 0; first < names.length; first += STAT_BATCH) {
      const describe = async (tieBreak: string): Promise<void> => {
        const updatedAt = await liveTime(join(ownerFolder, tieBreak));
        if (updatedAt !== undefined) logs.push({ updatedAt, tieBreak });
      };
      await Promise.all(names.slice(first, first + STAT_BATCH).map(describe));
    }
    return logs;
  }

  /** Expired logs must leave the disk even if no one asks for them again. */
  async function sweep(): Promise<void> {
    if (ttlMs === undefined || Date.now() - sweptAt < Math.max(MIN_SWEEP_INTERVAL_MS, ttlMs / 10)) return;
    sweptAt = Date.now();
    for (const name of await readdir(root)) if (/^[0-9a-f]{32}$/.test(name)) await logsIn(join(root, name));
  }

  async function create(key: StoreKey, line: string): Promise<boolean> {
    const header = JSON.stringify({ kvchat: FORMAT_VERSION, id: key.id, owner: key.owner });
    try {
      await writeAtomically(pathOf(key), (file) => file.writeFile(`${header}\n${line}`), {
        secret: true,
        exclusive: true,
      });
    } catch (error) {
      if (hasCode(error, "EEXIST") && (error as NodeJS.ErrnoException).syscall === "link") return false;
      throw error;
    }
    sweep().catch(() => {});
    return true;
  }

  return {
    async append(key, previous, { version, data }) {
      const line = `${JSON.stringify({ version, previous, data } satisfies Line)}\n`;
      const exists = (await liveTime(pathOf(key))) !== undefined;
      if (previous === null || !exists) return previous === null && !exists && create(key, line);
      const appending = withFile(open(pathOf(key), constants.O_RDWR | constants.O_APPEND), async (file) => {
        // The line is written again only if another writer's torn one ran into it.
        for (let next = await successorOf(file, previous); ; next = await successorOf(file, previous)) {
          if (next.version === version) await file.datasync();
          if (next.version !== null) return next.version === version;
          await writeAll(file, [Buffer.from(next.isTorn ? `\n${line}` : line)]);
        }
      });
      return (await appending.catch(ifMissing)) ?? false;
    },

    async read(key) {
      const path = pathOf(key);
      const bytes = (await liveTime(path)) === undefined ? undefined : await readFile(path).catch(ifMissing);
      return bytes && readHeader(bytes, path) ? readLog(bytes, path) : [];
    },

    async list(paging) {
      const { owner, limit, before } = readListOptions(paging);
      const items = [];
      for (const log of nextItems(await logsIn(folderOf(owner)), before, Infinity)) {
        const path = join(folderOf(owner), log.tieBreak);
        const reading = withFile(open(path), async (file) => readHeader(await readRange(file, 0, HEADER_BYTES), path));
        // One damaged or just deleted file must not hide the others.
        const header = await reading.catch(() => undefined);
        if (header && items.push({ ...log, id: header.id }) > limit) break;
      }
      return toPage(items, limit);
    },

    async delete(key) {
      const existed = (await liveTime(pathOf(key))) !== undefined;
      await rm(pathOf(key), { force: true });
      return existed;
    },
  };
}

function readHeader(bytes: Buffer, path: string): { id: string } {
  const [first = ""] = bytes.toString("utf8", 0, HEADER_BYTES).trimStart().split("\n");
  const [, version, id] = /^\{"kvchat":\s*(\d+),\s*"id":\s*("(?:[^"\\]|\\.)*")/.exec(first) ?? [];
  if (id === undefined) throw new KvchatError("DAMAGED", `${path} is damaged at line 1`);
  if (Number(version) !== FORMAT_VERSION)
    throw new KvchatError("UNSUPPORTED", `${path} has format version ${version}; upgrade kvchat`);
  return { id: JSON.parse(id) };
}
