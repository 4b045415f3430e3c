import { open } from "node:fs/promises";
import { hasCode, KvchatError, rethrowAs } from "../core/errors";
import { readRange, withFile, writeAll, writeAtomically } from "../core/files";
import type { SavedKv } from "../core/saved-kv";
import { frameKv, frameSections, readKv, SectionReader } from "./format";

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
  const parts = [preamble, ...(await frameSections(conversation)), ...(kv ? await frameKv(kv) : [])];
  const writing = writeAtomically(path, (file) => writeAll(file, parts), { secret: true });
  await writing.catch(rethrowAs("STORE_FAILED", `Cannot save ${path}`));
}

/** Damage to the conversation is an error; damage to the KV state is only reported. */
export function readSnapshot(path: string): Promise<Snapshot> {
  return withFile(open(path), async (file) => {
    const { size } = await file.stat();
    const preamble = await readRange(file, 0, PREAMBLE_BYTES);
    if (preamble.length < PREAMBLE_BYTES || preamble.toString("latin1", 0, MAGIC.length) !== MAGIC)
      throw new KvchatError("DAMAGED", size === 0 ? "it is empty" : "it is not a kvchat snapshot");
    const version = preamble.readUInt32LE(MAGIC.length);
    if (version !== VERSION) throw new KvchatError("UNSUPPORTED", `it has format version ${version}; upgrade kvchat`);
    const reader = new SectionReader({ size, read: (at, length) => readRange(file, at, length) }, PREAMBLE_BYTES);
    const conversation = await reader.json("its conversation");
    if (reader.atEnd) return { conversation, kv: "The snapshot holds no KV state" };
    return { conversation, kv: await readKv(reader).catch((error) => error.message as string) };
  }).catch((cause) => {
    if (hasCode(cause, "ENOENT")) throw new KvchatError("NOT_FOUND", `${path} does not exist`);
    const code = cause instanceof KvchatError ? "DAMAGED" : "STORE_FAILED";
    return rethrowAs(hasCode(cause, "UNSUPPORTED") ? "UNSUPPORTED" : code, `Cannot read ${path}`)(cause);
  });
}
