import { type FileHandle, open } from "node:fs/promises";
import { hasCode, KvchatError, rethrowAs } from "../core/errors";
import { readInto, readRange, withFile, writeAll, writeAtomically } from "../core/files";
import type { Pending } from "../core/lifetime";
import type { Allocate, SavedKv } from "../core/saved-kv";
import { frameData, frameIndex, frameJson, readKv, SectionReader } from "./format";
import { readAhead } from "./read-ahead";

/** The line break shows when a transfer has treated the file as text. */
const MAGIC = "KVCHAT\r\n";
const VERSION = 1;
const PREAMBLE_BYTES = 12;

export interface Snapshot {
  conversation: unknown;
  /** Or why there is none. */
  kv: SavedKv | string;
}

export function isSnapshot(start: Buffer): boolean {
  return start.toString("latin1", 0, MAGIC.length - 2) === MAGIC.trim();
}

export async function writeSnapshot(path: string, conversation: unknown, kv: SavedKv | undefined): Promise<void> {
  const preamble = Buffer.alloc(PREAMBLE_BYTES, MAGIC);
  preamble.writeUInt32LE(VERSION, MAGIC.length);
  const messages = Buffer.concat([preamble, ...(await frameJson(conversation))]);
  const write = async (file: FileHandle): Promise<void> => {
    await writeAll(file, [messages]);
    if (kv && !(await writeKv(file, kv))) await file.truncate(messages.length);
  };
  await writeAtomically(path, write, { secret: true }).catch(rethrowAs("STORE_FAILED", `Cannot save ${path}`));
}

/** False if some of the state left the cache before it was written. */
async function writeKv(file: FileHandle, kv: SavedKv): Promise<boolean> {
  await writeAll(file, await frameIndex(kv));
  const sections = [...kv.segments, ...kv.checkpoints].map(({ bytes, read }) => ({
    bytes,
    read: (allocate: Allocate) => read(allocate).then(frameData, () => undefined),
  }));
  let syncing: Pending;
  for await (const section of readAhead(sections)) {
    if (section === undefined) return false;
    await writeAll(file, section);
    // The disk takes what is written while more is copied. A failed sync stays here, as the next may not report it.
    syncing ??= file.datasync().then(() => (syncing = undefined));
    syncing.catch(() => {});
  }
  await syncing;
  return true;
}

/** The KV state can be read until `use` is done. Damage to the conversation is an error; damage to the KV state is not. */
export async function withSnapshot<T>(path: string, use: (snapshot: Snapshot) => Promise<T>): Promise<T> {
  const explain = (cause: unknown): never => {
    if (hasCode(cause, "ENOENT")) throw new KvchatError("NOT_FOUND", `${path} does not exist`);
    const code = cause instanceof KvchatError ? "DAMAGED" : "STORE_FAILED";
    return rethrowAs(hasCode(cause, "UNSUPPORTED") ? "UNSUPPORTED" : code, `Cannot read ${path}`)(cause);
  };
  return withFile(open(path).catch(explain), async (file) => use(await readSnapshot(file).catch(explain)));
}

async function readSnapshot(file: FileHandle): Promise<Snapshot> {
  const { size } = await file.stat();
  const preamble = await readRange(file, 0, PREAMBLE_BYTES);
  if (preamble.length < PREAMBLE_BYTES || preamble.toString("latin1", 0, MAGIC.length) !== MAGIC)
    throw new KvchatError("DAMAGED", size === 0 ? "it is empty" : "it is not a kvchat snapshot");
  const version = preamble.readUInt32LE(MAGIC.length);
  if (version !== VERSION) throw new KvchatError("UNSUPPORTED", `it has format version ${version}; upgrade kvchat`);
  const read = (at: number, length: number, allocate: Allocate): Promise<Uint8Array> =>
    readInto(file, at, allocate(length));
  const reader = new SectionReader({ size, read }, PREAMBLE_BYTES);
  const conversation = await reader.json("its conversation");
  if (reader.atEnd) return { conversation, kv: "The snapshot holds no KV state" };
  return { conversation, kv: await readKv(reader).catch((error) => error.message as string) };
}
