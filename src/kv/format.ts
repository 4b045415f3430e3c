// KV state in a file, be it a snapshot or a blob: a section of JSON, then a section for each segment and checkpoint.
import { crc32 } from "node:zlib";
import { expectArray, expectInteger, expectObject, expectString, is } from "../core/checks";
import { KvchatError } from "../core/errors";
import { parseJson } from "../core/json";
import { breather } from "../core/lifetime";
import type { Fingerprint, SavedKv } from "../core/saved-kv";

const HEADER_BYTES = 8;
const CHECKSUM_STEP = 2 ** 22;

interface KvIndex {
  fingerprint: Fingerprint;
  segments: readonly { start: number; tokens: readonly number[] }[];
  checkpoints: readonly number[];
}

export function frameKv({ fingerprint, segments, checkpoints }: SavedKv): Promise<Uint8Array[]> {
  const index: KvIndex = {
    fingerprint,
    segments: segments.map(({ start, tokens }) => ({ start, tokens: [...tokens] })),
    checkpoints: checkpoints.map(({ length }) => length),
  };
  return frameSections(index, ...[...segments, ...checkpoints].map(({ data }) => data));
}

export async function readKv(reader: SectionReader): Promise<SavedKv> {
  const { fingerprint, ...index } = expectObject(await reader.json<KvIndex>("The KV index"), "the KV index");
  for (const value of Object.values(expectObject(fingerprint, "the fingerprint")))
    expectString(value, "the fingerprint");
  const segments = expectArray(index.segments, "segments").map((segment) => ({
    start: expectInteger(segment?.start, "a segment's start", 0),
    tokens: Int32Array.from(is.list(is.integer(-(2 ** 31)))(segment.tokens, "a segment's tokens")),
  }));
  const checkpoints = is
    .list(is.integer(1))(index.checkpoints, "checkpoints")
    .map((length) => ({ length }));
  return { fingerprint, segments: await reader.fill(segments), checkpoints: await reader.fill(checkpoints) };
}

/** A section of JSON and some of bytes, each framed with its length and CRC-32. */
export async function frameSections(json: unknown, ...parts: Uint8Array[]): Promise<Uint8Array[]> {
  const framed: Uint8Array[] = [];
  const breathe = breather();
  for (const part of [Buffer.from(JSON.stringify(json)), ...parts]) {
    const header = Buffer.alloc(HEADER_BYTES);
    header.writeUInt32LE(part.length, 0);
    header.writeUInt32LE(await checksum(part, breathe), 4);
    framed.push(header, part);
  }
  return framed;
}

/** Random access to a file or a blob. */
interface Source {
  size: number;
  read(position: number, length: number): Promise<Uint8Array> | Uint8Array;
}

/** Reads framed sections in order. A length is believed only as far as the source goes. */
export class SectionReader {
  readonly #breathe = breather();

  constructor(
    private readonly source: Source,
    private position: number = 0,
  ) {}

  get atEnd(): boolean {
    return this.position === this.source.size;
  }

  async json<T>(name: string): Promise<T> {
    const read = await this.#locate(name);
    return parseJson(new TextDecoder().decode(await read()), name);
  }

  /** Gives each item the next section as its `data`. They are read side by side. */
  async fill<T>(items: readonly T[]): Promise<(T & { data: Uint8Array })[]> {
    const located = [];
    for (const item of items) located.push({ item, read: await this.#locate("The KV state") });
    const reads = located.map(async ({ item, read }) => ({ ...item, data: await read() }));
    // No read may be under way when a failure closes the file.
    await Promise.allSettled(reads);
    return Promise.all(reads);
  }

  /** Steps over a section, and returns the function that reads and checks it. */
  async #locate(name: string): Promise<() => Promise<Uint8Array>> {
    const start = this.position + HEADER_BYTES;
    const header = Buffer.from(await this.source.read(this.position, HEADER_BYTES));
    const length = header.length === HEADER_BYTES ? header.readUInt32LE(0) : Infinity;
    if (length > this.source.size - start) throw new KvchatError("DAMAGED", `${name} is cut short`);
    this.position = start + length;
    return async () => {
      const bytes = await this.source.read(start, length);
      if ((await checksum(bytes, this.#breathe)) === header.readUInt32LE(4)) return bytes;
      throw new KvchatError("DAMAGED", `${name} fails its checksum`);
    };
  }
}

async function checksum(bytes: Uint8Array, breathe: () => unknown): Promise<number> {
  let crc = 0;
  for (let at = 0; at < bytes.length; at += CHECKSUM_STEP) {
    crc = crc32(bytes.subarray(at, at + CHECKSUM_STEP), crc);
    await breathe();
  }
  return crc;
}
