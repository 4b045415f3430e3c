import { open, readdir } from "node:fs/promises";
import { join } from "node:path";
import { KvchatError } from "../../core/errors";
import { readRange, withFile } from "../../core/files";
import { fromBfloats, fromHalves } from "./numbers";

export interface StoredTensor {
  name: string;
  /** Outermost dimension first. */
  shape: number[];
  /** The values, `length` at a time. */
  read(length: number): AsyncIterable<Float32Array>;
}

type HeaderEntry = { dtype: string; shape: number[]; data_offsets: [number, number] };

const FORMATS: Record<string, { bytes: number; decode(buffer: ArrayBuffer): Float32Array }> = {
  F32: { bytes: 4, decode: (buffer) => new Float32Array(buffer) },
  F16: { bytes: 2, decode: (buffer) => fromHalves(new Uint16Array(buffer)) },
  BF16: { bytes: 2, decode: (buffer) => fromBfloats(new Uint16Array(buffer)) },
};
/** Small enough to quantize within a few milliseconds. */
export const PIECE_VALUES = 2 ** 19;
const MAX_HEADER_BYTES = 100e6;

export async function listTensors(folder: string): Promise<StoredTensor[]> {
  const files = (chooseSafetensors(await readdir(folder)) ?? []).filter((file) => file.endsWith(".safetensors"));
  return (await Promise.all(files.sort().map((file) => listFile(join(folder, file))))).flat();
}

async function listFile(path: string): Promise<StoredTensor[]> {
  const headerLength = Number(new DataView(await readExactly(path, 0, 8)).getBigUint64(0, true));
  if (headerLength > MAX_HEADER_BYTES) throw new KvchatError("INVALID_MODEL", `${path} is not a safetensors file`);
  const { __metadata__, ...entries } = JSON.parse(Buffer.from(await readExactly(path, 8, headerLength)).toString());
  return Object.entries<HeaderEntry>(entries).map(([name, { dtype, shape, data_offsets: offsets }]) => {
    const format = FORMATS[dtype];
    async function* read(length: number): AsyncIterable<Float32Array> {
      if (!format) throw new KvchatError("UNSUPPORTED", `${name} is stored as ${dtype}; use a GGUF of this model`);
      const step = length * format.bytes;
      for (let at = offsets[0]; at < offsets[1]; at += step) {
        yield format.decode(await readExactly(path, 8 + headerLength + at, Math.min(step, offsets[1] - at)));
      }
    }
    return { name, shape, read };
  });
}

async function readExactly(path: string, position: number, length: number): Promise<ArrayBuffer> {
  const bytes = await withFile(open(path), (file) => readRange(file, position, length));
  if (bytes.length < length) throw new KvchatError("INVALID_MODEL", `${path} is truncated`);
  return bytes.buffer;
}

/** What a conversion reads; undefined when there are no safetensors. */
export function chooseSafetensors(files: readonly string[]): string[] | undefined {
  const weights = files.filter((file) => /^model(-\d+-of-\d+)?\.safetensors$/.test(file));
  const settings = files.filter((file) =>
    /^(config|tokenizer|tokenizer_config|preprocessor_config|modules|1_Pooling\/config)\.json$|^chat_template\.jinja$/.test(
      file,
    ),
  );
  return weights.length > 0 ? [...settings, ...weights] : undefined;
}
