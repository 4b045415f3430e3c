import { crc32 } from "node:zlib";
import { KvchatError } from "../core/errors";
import { breather } from "../core/lifetime";

const HEADER_BYTES = 8;
const CHECKSUM_STEP = 2 ** 22;

/** Random access to a file or a blob. */
export interface Source {
  size: number;
  read(position: number, length: number): Promise<Uint8Array> | Uint8Array;
}

/** Frames each part with its length and CRC-32. */
export async function frameSections(parts: readonly Uint8Array[]): Promise<Uint8Array[]> {
  const framed: Uint8Array[] = [];
  const breathe = breather();
  for (const part of parts) {
    const header = Buffer.alloc(HEADER_BYTES);
    header.writeUInt32LE(part.length, 0);
    header.writeUInt32LE(await checksum(part, breathe), 4);
    framed.push(header, part);
  }
  return framed;
}

/** Reads framed sections in order. A length is believed only as far as the source goes. */
export class SectionReader {
  readonly #breathe = breather();

  constructor(
    private readonly source: Source,
    private position: number = 0,
  ) {}

  async next(name: string): Promise<Uint8Array> {
    return this.#verified(await this.#locate(name), name);
  }

  /** Reads the sections side by side. */
  async nextAll(count: number, name: string): Promise<Uint8Array[]> {
    const places = [];
    while (places.length < count) places.push(await this.#locate(name));
    const outcomes = await Promise.allSettled(places.map((place) => this.#verified(place, name)));
    return outcomes.map((outcome) => {
      if (outcome.status === "rejected") throw outcome.reason;
      return outcome.value;
    });
  }

  async #locate(name: string): Promise<{ start: number; length: number; crc: number }> {
    const start = this.position + HEADER_BYTES;
    const header = Buffer.from(await this.source.read(this.position, HEADER_BYTES));
    const length = header.length === HEADER_BYTES ? header.readUInt32LE(0) : Infinity;
    if (length > this.source.size - start) throw new KvchatError("DAMAGED", `${name} is cut short`);
    this.position = start + length;
    return { start, length, crc: header.readUInt32LE(4) };
  }

  async #verified(
    { start, length, crc }: { start: number; length: number; crc: number },
    name: string,
  ): Promise<Uint8Array> {
    const bytes = await this.source.read(start, length);
    if ((await checksum(bytes, this.#breathe)) !== crc) throw new KvchatError("DAMAGED", `${name} fails its checksum`);
    return bytes;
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
