import { open } from "node:fs/promises";
import { hasCode, KvchatError } from "../core/errors";
import { readRange, withFile, writeAll, writeAtomically } from "../core/files";
import { parseJson } from "../core/json";
import type { SavedState } from "../core/saved-kv";
import { frameState, readState } from "./kv-sections";
import { frameSections, SectionReader } from "./sections";

/** The line break shows when a transfer has treated the file as text. */
const MAGIC = "KVCHAT\r\n";
const VERSION = 1;
const PREAMBLE_BYTES = 12;

export interface Snapshot {
  conversation: unknown;
  /** Or why there is none. */
  state: SavedState | string;
}

export function isSnapshot(start: Buffer): boolean {
  return start.toString("latin1", 0, MAGIC.length - 2) === MAGIC.trim();
}

export async function writeSnapshot(path: string, conversation: unknown, state: SavedState | undefined): Promise<void> {
  const preamble = Buffer.alloc(PREAMBLE_BYTES, MAGIC);
  preamble.writeUInt32LE(VERSION, MAGIC.length);
  const parts = [
    preamble,
    ...(await frameSections([Buffer.from(JSON.stringify(conversation))])),
    ...(state ? await frameState(state) : []),
  ];
  await writeAtomically(path, (file) => writeAll(file, parts), { secret: true }).catch((cause) => {
    throw new KvchatError("STORE_FAILED", `Cannot save ${path}: ${cause.message}`, { cause });
  });
}

/** Damage to the conversation is an error; damage to the KV state is only reported. */
export function readSnapshot(path: string): Promise<Snapshot> {
  return withFile(open(path), async (file) => {
    const { size } = await file.stat();
    const preamble = await readRange(file, 0, PREAMBLE_BYTES);
    if (preamble.length < PREAMBLE_BYTES || preamble.toString("latin1", 0, MAGIC.length) !== MAGIC) {
      throw new KvchatError("DAMAGED", size === 0 ? "it is empty" : "it is not a kvchat snapshot");
    }
    const version = preamble.readUInt32LE(MAGIC.length);
    if (version !== VERSION) throw new KvchatError("UNSUPPORTED", `it has format version ${version}; upgrade kvchat`);
    const reader = new SectionReader(
      { size, read: (position, length) => readRange(file, position, length) },
      PREAMBLE_BYTES,
    );
    const text = await reader.next("its conversation");
    const conversation = parseJson(new TextDecoder().decode(text), "its conversation");
    if (size === PREAMBLE_BYTES + 8 + text.length) return { conversation, state: "The snapshot holds no KV state" };
    return { conversation, state: await readState(reader).catch((error) => error.message as string) };
  }).catch((cause) => {
    if (hasCode(cause, "ENOENT")) throw new KvchatError("NOT_FOUND", `${path} does not exist`);
    const code = hasCode(cause, "UNSUPPORTED")
      ? "UNSUPPORTED"
      : cause instanceof KvchatError
        ? "DAMAGED"
        : "STORE_FAILED";
    throw new KvchatError(code, `Cannot read ${path}: ${cause.message}`, { cause });
  });
}
