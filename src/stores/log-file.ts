import { constants } from "node:fs";
import { link, mkdir, open, readFile, rm } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { digest } from "../core/digest";
import { hasCode, KvchatError } from "../core/errors";
import { ifMissing, namesIn, readRange, replaceFile, syncFolder, withFile, writeAll } from "../core/files";
import { type Line, parseLog, successorOf } from "./json-lines";
import type { StoredRecord, StoreKey } from "./store";

const FORMAT_VERSION = 1;
const HEADER_BYTES = 4096;
const PRIVATE = { folder: 0o700, file: 0o600 };

/**
 * One conversation's file. A new one is first written whole in the staging folder. To replace a log, its writer then
 * wins a line in the old file like any other, and whoever reads that line moves the new file into place. A file can be
 * moved only once, so this needs no lock, and a writer that is killed leaves either the old log or the new one.
 */
export class LogFile {
  readonly #stagedPrefix: string;

  constructor(
    readonly path: string,
    private readonly staging: string,
  ) {
    this.#stagedPrefix = `${basename(dirname(path))}-${basename(path, ".jsonl")}-`;
  }

  async create(key: StoreKey, record: StoredRecord): Promise<boolean> {
    const firstCreated = await mkdir(dirname(this.path), { recursive: true, mode: PRIVATE.folder });
    const staged = await this.#stage(key, record);
    try {
      await link(staged, this.path);
    } catch (error) {
      if (hasCode(error, "EEXIST")) return false;
      throw error;
    } finally {
      await rm(staged, { force: true });
    }
    await syncFolder(dirname(this.path));
    if (firstCreated) await syncFolder(dirname(firstCreated));
    return true;
  }

  async append(line: Line): Promise<boolean> {
    const text = `${JSON.stringify(line)}\n`;
    const previous = line.previous ?? "";
    const appending = withFile(open(this.path, constants.O_RDWR | constants.O_APPEND), async (file) => {
      // The line is written again only if another writer's torn one ran into it.
      for (let next = await successorOf(file, previous); ; next = await successorOf(file, previous)) {
        if (next.version === line.version) await file.datasync();
        if (next.version !== null) return next.version === line.version;
        await writeAll(file, [Buffer.from(next.isTorn ? `\n${text}` : text)]);
      }
    });
    return (await appending.catch(ifMissing)) ?? false;
  }

  async replace(key: StoreKey, previous: string, record: StoredRecord): Promise<boolean> {
    // If this writer wins, those that staged a file earlier have lost or were killed.
    const earlier = await this.#stagedFiles();
    const staged = await this.#stage(key, record);
    await syncFolder(this.staging);
    const hasWon = await this.append({ version: record.version, previous, data: {}, isReplaced: true });
    if (hasWon) await this.#moveIntoPlace(record.version);
    await Promise.all((hasWon ? earlier : [staged]).map((path) => rm(path, { force: true })));
    return hasWon;
  }

  async isLatest(version: string): Promise<boolean> {
    const next = await withFile(open(this.path), (file) => successorOf(file, version)).catch(ifMissing);
    return next?.version === null;
  }

  /** `moved` is a replacement that has been looked for already. Its line changes nothing, should its file be lost. */
  async read(moved?: string): Promise<StoredRecord[]> {
    const bytes = await readFile(this.path).catch(ifMissing);
    const lines = bytes && parseHeader(bytes, this.path) ? await parseLog(bytes, this.path) : [];
    const last = lines.at(-1);
    if (!last?.isReplaced || last.version === moved) return lines.map(({ version, data }) => ({ version, data }));
    await this.#moveIntoPlace(last.version);
    return this.read(last.version);
  }

  readHeader(): Promise<{ id: string }> {
    return withFile(open(this.path), async (file) => parseHeader(await readRange(file, 0, HEADER_BYTES), this.path));
  }

  /** Staged files go first, so that none is moved into place afterwards. */
  async delete(): Promise<void> {
    for (const path of [...(await this.#stagedFiles()), this.path]) await rm(path, { force: true });
  }

  async #stage({ id, owner }: StoreKey, { version, data }: StoredRecord): Promise<string> {
    const lines = [{ kvchat: FORMAT_VERSION, id, owner }, { version, previous: null, data } satisfies Line];
    const path = this.#stagedPath(version);
    await mkdir(this.staging, { recursive: true, mode: PRIVATE.folder });
    try {
      await withFile(open(path, "w", PRIVATE.file), async (file) => {
        await file.writeFile(lines.map((line) => `${JSON.stringify(line)}\n`).join(""));
        await file.sync();
      });
    } catch (error) {
      await rm(path, { force: true });
      throw error;
    }
    return path;
  }

  async #moveIntoPlace(version: string): Promise<void> {
    await replaceFile(this.#stagedPath(version), this.path).catch(ifMissing);
    await syncFolder(dirname(this.path));
  }

  #stagedPath(version: string): string {
    return join(this.staging, this.#stagedPrefix + digest(version));
  }

  async #stagedFiles(): Promise<string[]> {
    const names = await namesIn(this.staging);
    return names.filter((name) => name.startsWith(this.#stagedPrefix)).map((name) => join(this.staging, name));
  }
}

function parseHeader(bytes: Buffer, path: string): { id: string } {
  const [first = ""] = bytes.toString("utf8", 0, HEADER_BYTES).trimStart().split("\n");
  const [, version, id] = /^\{"kvchat":\s*(\d+),\s*"id":\s*("(?:[^"\\]|\\.)*")/.exec(first) ?? [];
  if (id === undefined) throw new KvchatError("DAMAGED", `${path} is damaged at line 1`);
  if (Number(version) !== FORMAT_VERSION)
    throw new KvchatError("UNSUPPORTED", `${path} has format version ${version}; upgrade kvchat`);
  return { id: JSON.parse(id) };
}
