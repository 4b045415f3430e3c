import { GGMLQuantizationType, type GGUFTypedMetadata, GGUFValueType, serializeGgufMetadata } from "@huggingface/gguf";
import { writeAtomically } from "../../core/files";
import { Q8_BLOCK, Q8_BLOCK_BYTES, quantizeQ8 } from "./numbers";

export type MetadataValue = { type: GGUFValueType; subType?: GGUFValueType; value: unknown };
export type Metadata = Record<string, MetadataValue>;

export interface Tensor {
  name: string;
  /** Innermost dimension first. */
  shape: readonly number[];
  quantize: boolean;
  /** The values in order, in pieces of whole rows. */
  values(): AsyncIterable<Float32Array> | Iterable<Float32Array>;
}

/** A tensor as the file holds it. */
export interface EncodedTensor extends Pick<Tensor, "name" | "shape"> {
  type: GGMLQuantizationType;
  byteLength: number;
  bytes(): AsyncIterable<Uint8Array> | Iterable<Uint8Array>;
}

const ALIGNMENT = 32;

export const text = (value: string): MetadataValue => ({ type: GGUFValueType.STRING, value });
export const count = (value: number): MetadataValue => ({ type: GGUFValueType.UINT32, value });
export const real = (value: number): MetadataValue => ({ type: GGUFValueType.FLOAT32, value });
export const flag = (value: boolean): MetadataValue => ({ type: GGUFValueType.BOOL, value });
export const texts = (value: string[]): MetadataValue => list(GGUFValueType.STRING, value);
export const reals = (value: number[]): MetadataValue => list(GGUFValueType.FLOAT32, value);
export const integers = (value: number[]): MetadataValue => list(GGUFValueType.INT32, value);

function list(subType: GGUFValueType, value: unknown[]): MetadataValue {
  return { type: GGUFValueType.ARRAY, subType, value };
}

/** As F32, or as Q8_0 if the tensor asks for that. */
export function encode({ name, shape, quantize, values }: Tensor): EncodedTensor {
  const elements = shape.reduce((product, size) => product * size, 1);
  return {
    name,
    shape,
    type: quantize ? GGMLQuantizationType.Q8_0 : GGMLQuantizationType.F32,
    byteLength: quantize ? (elements / Q8_BLOCK) * Q8_BLOCK_BYTES : elements * 4,
    async *bytes() {
      for await (const piece of values())
        yield quantize ? quantizeQ8(piece) : new Uint8Array(piece.buffer, piece.byteOffset, piece.byteLength);
    },
  };
}

/** Streams a GGUF to `path`. */
export function writeGguf(path: string, metadata: Metadata, tensors: readonly EncodedTensor[]): Promise<void> {
  return writeAtomically(path, async (file) => {
    const counts = { version: count(3), tensor_count: { type: GGUFValueType.UINT64, value: BigInt(tensors.length) } };
    const fields = { ...counts, ...metadata } as unknown as GGUFTypedMetadata;
    const header = [serializeGgufMetadata(fields, { alignment: 1 })];
    let offset = 0;
    for (const tensor of tensors) {
      header.push(describe(tensor, offset));
      offset += tensor.byteLength + padding(tensor.byteLength).length;
    }
    const headerBytes = Buffer.concat(header);
    await file.writeFile(Buffer.concat([headerBytes, padding(headerBytes.length)]));
    for (const tensor of tensors) {
      for await (const bytes of tensor.bytes()) await file.writeFile(bytes);
      await file.writeFile(padding(tensor.byteLength));
    }
  });
}

function describe({ name, shape, type }: EncodedTensor, offset: number): Buffer {
  const u32 = (value: number): Buffer => Buffer.from(Uint32Array.of(value).buffer);
  const u64 = (value: number): Buffer => Buffer.from(BigUint64Array.of(BigInt(value)).buffer);
  const label = Buffer.from(name);
  return Buffer.concat([u64(label.length), label, u32(shape.length), ...shape.map(u64), u32(type), u64(offset)]);
}

function padding(length: number): Buffer {
  return Buffer.alloc((ALIGNMENT - (length % ALIGNMENT)) % ALIGNMENT);
}
