import { GGMLQuantizationType, type GGUFTypedMetadata, GGUFValueType, serializeGgufMetadata } from "@huggingface/gguf";
import { writeAtomically } from "../../files";
import { Q8_BLOCK, Q8_BLOCK_BYTES, quantizeQ8 } from "./numbers";

export interface MetadataValue {
  type: GGUFValueType;
  subType?: GGUFValueType;
  value: unknown;
}
export type Metadata = Record<string, MetadataValue>;

export interface Tensor {
  name: string;
  /** Innermost dimension first. */
  shape: readonly number[];
  quantize: boolean;
  /** The values in order, in pieces of whole rows. */
  values(): AsyncIterable<Float32Array> | Iterable<Float32Array>;
}

const ALIGNMENT = 32;

export const text = (value: string): MetadataValue => ({ type: GGUFValueType.STRING, value });
export const count = (value: number): MetadataValue => ({ type: GGUFValueType.UINT32, value });
export const real = (value: number): MetadataValue => ({ type: GGUFValueType.FLOAT32, value });
export const flag = (value: boolean): MetadataValue => ({ type: GGUFValueType.BOOL, value });
export const texts = (value: string[]): MetadataValue => list(GGUFValueType.STRING, value);
export const integers = (value: number[]): MetadataValue => list(GGUFValueType.INT32, value);

function list(subType: GGUFValueType, value: unknown[]): MetadataValue {
  return { type: GGUFValueType.ARRAY, subType, value };
}

/** Streams a GGUF of F32 and Q8_0 tensors to `path`. */
export function writeGguf(path: string, metadata: Metadata, tensors: readonly Tensor[]): Promise<void> {
  return writeAtomically(path, async (file) => {
    const counts = { version: count(3), tensor_count: { type: GGUFValueType.UINT64, value: BigInt(tensors.length) } };
    const header = [
      serializeGgufMetadata({ ...counts, ...metadata } as unknown as GGUFTypedMetadata, { alignment: 1 }),
    ];
    let offset = 0;
    for (const tensor of tensors) {
      header.push(describe(tensor, offset));
      offset += byteLength(tensor) + padding(byteLength(tensor)).length;
    }
    const headerBytes = Buffer.concat(header);
    await file.writeFile(Buffer.concat([headerBytes, padding(headerBytes.length)]));
    for (const tensor of tensors) {
      for await (const values of tensor.values()) {
        await file.writeFile(
          tensor.quantize ? quantizeQ8(values) : new Uint8Array(values.buffer, values.byteOffset, values.byteLength),
        );
      }
      await file.writeFile(padding(byteLength(tensor)));
    }
  });
}

function describe({ name, shape, quantize }: Tensor, offset: number): Buffer {
  const u32 = (value: number): Buffer => Buffer.from(Uint32Array.of(value).buffer);
  const u64 = (value: number): Buffer => Buffer.from(BigUint64Array.of(BigInt(value)).buffer);
  const type = quantize ? GGMLQuantizationType.Q8_0 : GGMLQuantizationType.F32;
  return Buffer.concat([
    u64(Buffer.byteLength(name)),
    Buffer.from(name),
    u32(shape.length),
    ...shape.map(u64),
    u32(type),
    u64(offset),
  ]);
}

function byteLength({ shape, quantize }: Tensor): number {
  const elements = shape.reduce((product, size) => product * size, 1);
  return quantize ? (elements / Q8_BLOCK) * Q8_BLOCK_BYTES : elements * 4;
}

function padding(length: number): Buffer {
  return Buffer.alloc((ALIGNMENT - (length % ALIGNMENT)) % ALIGNMENT);
}
