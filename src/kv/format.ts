// KV state in a file, be it a snapshot or a blob: a section of JSON, then a section for each segment and checkpoint.
import { crc32 } from "node:zlib";
import { expectArray, expectInteger, expectObject, expectString, is } from "../core/checks";
import { KvchatError } from "../core/errors";
import { parseJson } from "../core/json";
import { breathe } from "../core/lifetime";
import type { Allocate, Checkpoint, Fingerprint, Piece, SavedKv, Segment, Unread } from "../core/saved-kv";
import { xxh3 } from "../llama/checksum";
import { allocateFresh } from "./read-ahead";

const HEADER_BYTES = 8;
const CRC_STEP = 2 ** 22;

type Checksum = (bytes: Uint8Array) => Promise<number>;

interface KvIndex {
  fingerprint: Fingerprint;
  segments: readonly { start: number; tokens: readonly number[] }[];
  checkpoints: readonly number[];
  /** Of the sections that follow. Without it, they have a CRC-32. */
  checksum?: "xxh3";
}

export function frameIndex({ fingerprint, segments, checkpoints }: SavedKv): Promise<Uint8Array[]> {
  return frameJson({
    fingerprint,
    segments: segments.map(({ start, tokens }) => ({ start, tokens: Array.from(tokens) })),
    checkpoints: checkpoints.map(({ length }) => length),
    checksum: "xxh3",
  } satisfies KvIndex);
}

export async function frameJson(json: unknown): Promise<Uint8Array[]> {
  await breathe();
  const text = JSON.stringify(json);
  await breathe();
  return frame(Buffer.from(text), crc);
}

export function frameData(data: Uint8Array): Promise<Uint8Array[]> {
  return frame(data, xxh3);
}

/** Reads the index. Each segment and checkpoint is checked when it is read. */
export async function readKv(reader: SectionReader): Promise<SavedKv> {
  const { fingerprint, ...index } = expectObject(await reader.json<KvIndex>("The KV index"), "the KV index");
  for (const value of Object.values(expectObject(fingerprint, "the fingerprint")))
    expectString(value, "the fingerprint");
  const next = (): Promise<Piece<Uint8Array>> => reader.locate("The KV state", index.checksum === "xxh3" ? xxh3 : crc);
  const segments: Unread<Segment>[] = [];
  const checkpoints: Unread<Checkpoint>[] = [];
  for (const segment of expectArray(index.segments, "segments")) {
    const start = expectInteger(segment?.start, "a segment's start", 0);
    const tokens = Int32Array.from(is.list(is.integer(-(2 ** 31)))(segment.tokens, "a segment's tokens"));
    segments.push({ start, tokens, ...(await next()) });
  }
  for (const length of is.list(is.integer(1))(index.checkpoints, "checkpoints"))
    checkpoints.push({ length, ...(await next()) });
  return { fingerprint, segments, checkpoints };
}

/** Random access to a file or a blob. */
interface Source {
  size: number;
  read(position: number, length: number, allocate: Allocate): Promise<Uint8Array> | Uint8Array;
}

/** Reads framed sections in order. A length is believed only as far as the source goes. */
export class SectionReader {
  constructor(
    private readonly source: Source,
    private position: number = 0,
  ) {}

  get atEnd(): boolean {
    return this.position === this.source.size;
  }

  async json<T>(name: string): Promise<T> {
    const section = await this.locate(name, crc);
    const text = new TextDecoder().decode(await section.read(allocateFresh));
    await breathe();
    const json = parseJson<T>(text, name);
    await breathe();
    return json;
  }

  /** Steps over a section, which can then be read and checked at any time. */
  async locate(name: string, checksum: Checksum): Promise<Piece<Uint8Array>> {
    const start = this.position + HEADER_BYTES;
    const header = Buffer.from(await this.source.read(this.position, HEADER_BYTES, allocateFresh));
    const bytes = header.length === HEADER_BYTES ? header.readUInt32LE(0) : Infinity;
    if (bytes > this.source.size - start) throw new KvchatError("DAMAGED", `${name} is cut short`);
    this.position = start + bytes;
    const read = async (allocate: Allocate): Promise<Uint8Array> => {
      const data = await this.source.read(start, bytes, allocate);
      if ((await checksum(data)) === header.readUInt32LE(4)) return data;
      throw new KvchatError("DAMAGED", `${name} fails its checksum`);
    };
    return { bytes, read };
  }
}

/** A section is its length, its checksum and its bytes. */
async function frame(bytes: Uint8Array, checksum: Checksum): Promise<Uint8Array[]> {
  const header = Buffer.alloc(HEADER_BYTES);
  header.writeUInt32LE(bytes.length, 0);
  header.writeUInt32LE(await checksum(bytes), 4);
  return [header, bytes];
}

async function crc(bytes: Uint8Array): Promise<number> {
  let sum = 0;
  for (let at = 0; at < bytes.length; at += CRC_STEP) {
    sum = crc32(bytes.subarray(at, at + CRC_STEP), sum);
    await breathe();
  }
  return sum;
}
