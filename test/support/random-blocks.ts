// Quantised weights made directly from random bytes, which takes seconds for billions of them.
import { createCipheriv } from "node:crypto";
import { GGMLQuantizationType } from "@huggingface/gguf";
import type { EncodedTensor } from "../../src/models/convert/gguf-writer";
import { toHalf } from "../../src/models/convert/numbers";

interface Layout {
  columns: number;
  bytes: number;
  /** The standard deviation of a random block's weights when its scale is 1. */
  deviation: number;
  setScale(blocks: Buffer, start: number, scale: number): void;
}

const halfAt =
  (offset: number): Layout["setScale"] =>
  (blocks, start, scale) =>
    blocks.writeUInt16LE(toHalf(scale), start + offset);

/** Subtracting the mean quant centres the weights on zero. */
const withMinimum =
  (meanQuant: number): Layout["setScale"] =>
  (blocks, start, scale) => {
    halfAt(0)(blocks, start, scale);
    halfAt(2)(blocks, start, scale * meanQuant);
  };

const exponent: Layout["setScale"] = (blocks, start, scale) =>
  blocks.writeUInt8(128 + Math.round(Math.log2(scale)), start);

export type Format = "Q4_0" | "Q5_0" | "Q8_0" | "IQ4_NL" | "MXFP4" | "Q3_K" | "Q4_K" | "Q5_K" | "Q6_K" | "IQ4_XS";
export type Quantization = Format | "Q4_K_M";

export const LAYOUTS: Record<Format, Layout> = {
  Q4_0: { columns: 32, bytes: 18, deviation: 4.6, setScale: halfAt(0) },
  Q5_0: { columns: 32, bytes: 22, deviation: 9.2, setScale: halfAt(0) },
  Q8_0: { columns: 32, bytes: 34, deviation: 74, setScale: halfAt(0) },
  IQ4_NL: { columns: 32, bytes: 18, deviation: 67, setScale: halfAt(0) },
  MXFP4: { columns: 32, bytes: 17, deviation: 5.9, setScale: exponent },
  Q3_K: { columns: 256, bytes: 110, deviation: 43, setScale: halfAt(108) },
  Q4_K: { columns: 256, bytes: 144, deviation: 260, setScale: withMinimum(7.5) },
  Q5_K: { columns: 256, bytes: 176, deviation: 530, setScale: withMinimum(15.5) },
  Q6_K: { columns: 256, bytes: 210, deviation: 1370, setScale: halfAt(208) },
  IQ4_XS: { columns: 256, bytes: 136, deviation: 1240, setScale: halfAt(0) },
};

const PIECE_ROWS = 1024;

/** The format of one tensor in a file of this quantization, by llama-quantize's rules. Undefined means F32. */
export function formatOf(
  quantization: Quantization,
  name: string,
  shape: number[],
  layers: number,
): Format | undefined {
  const fits = (format: Format): boolean => shape[0]! % LAYOUTS[format].columns === 0;
  if (shape.length === 1 || name.endsWith("ffn_gate_inp")) return undefined;
  if (quantization !== "Q4_K_M") return [quantization].find(fits);
  // The first and last eighths of the layers get more bits, and every third of those between.
  const [layer, eighth] = [Number(name.split(".")[1]), Math.floor(layers / 8)];
  const isFavoured = layer < eighth || layer >= Math.floor((7 * layers) / 8) || (layer - eighth) % 3 === 2;
  const getsMoreBits = name === "token_embd" || (isFavoured && /attn_v|attn_qkv|ffn_down/.test(name));
  return (getsMoreBits ? (["Q6_K", "Q8_0"] as const) : (["Q4_K", "Q5_0"] as const)).find(fits);
}

/** Weights of a size that keeps a product's variance, times `rowScale`. */
export function randomBlocks(
  name: string,
  shape: number[],
  format: Format,
  random: () => number,
  rowScale = (_row: number): number => 1,
): EncodedTensor {
  const { columns, bytes, deviation, setScale } = LAYOUTS[format];
  const [width, ...outer] = shape as [number, ...number[]];
  const [rows, rowBytes] = [outer.reduce((product, size) => product * size, 1), (width / columns) * bytes];
  const key = Uint8Array.from({ length: 16 }, () => 256 * random());
  return {
    name,
    shape,
    type: GGMLQuantizationType[format],
    byteLength: rows * rowBytes,
    *bytes() {
      // A cipher is the fastest seeded source of bytes at hand.
      const noise = createCipheriv("aes-128-ctr", key, key);
      for (let first = 0; first < rows; first += PIECE_ROWS) {
        const blocks = noise.update(Buffer.alloc(Math.min(PIECE_ROWS, rows - first) * rowBytes));
        for (let row = 0; row * rowBytes < blocks.length; row++) {
          const scale = rowScale(first + row) / (deviation * Math.sqrt(width));
          for (let start = 0; start < rowBytes; start += bytes) setScale(blocks, row * rowBytes + start, scale);
        }
        yield blocks;
      }
    },
  };
}
