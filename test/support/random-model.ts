import { createHash } from "node:crypto";
import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import {
  count,
  type EncodedTensor,
  encode,
  type Metadata,
  real,
  text,
  writeGguf,
} from "../../src/models/convert/gguf-writer";
import { type ArchitectureName, architectures, defaultOuter, type Shape } from "./architectures";
import { seeded } from "./random";
import { formatOf, type Quantization, randomBlocks } from "./random-blocks";
import { CHATML, realVocabulary, smallVocabulary } from "./vocabularies";

export interface RandomModelOptions {
  architecture?: ArchitectureName;
  shape?: Partial<Shape>;
  /** One of llama.cpp's. Default: a small part of GPT-2's, with ChatML's tokens. */
  vocabulary?: string;
  /** The control and added tokens of the default vocabulary. */
  markup?: [control: string[], added: string[]];
  template?: string | null;
  metadata?: Metadata;
  /** Default: none, so that every weight is F32. */
  quantization?: Quantization;
  /** Gives only whole words a chance of being sampled, so that replies tokenize as they were generated. */
  wholeWords?: boolean;
  seed?: number;
}

const TINY: Shape = { width: 128, layers: 2, heads: 2, kvHeads: 1, headSize: 64, feedForward: 128 };
const sources = ["random-model", "random-blocks", "architectures", "vocabularies"].map((name) =>
  readFileSync(join(__dirname, `${name}.ts`)),
);

/** The path of a file that `write` makes once for each `recipe`. */
export async function cachedFile(recipe: unknown, write: (path: string) => Promise<void>): Promise<string> {
  const name = createHash("sha256").update(Buffer.concat(sources)).update(JSON.stringify(recipe)).digest("hex");
  const path = join(__dirname, "../../.cache/models", `${name.slice(0, 16)}.gguf`);
  if (!existsSync(path)) await write(path);
  return path;
}

/** A GGUF of a real architecture with seeded random weights. */
export function randomModel(options: RandomModelOptions = {}): Promise<string> {
  return cachedFile(options, async (path) => {
    const { metadata, tensors } = await describeRandomModel(options);
    await writeGguf(path, metadata, tensors);
  });
}

export async function describeRandomModel(
  options: RandomModelOptions,
): Promise<{ metadata: Metadata; tensors: EncodedTensor[] }> {
  const { architecture: name = "llama", template = CHATML, quantization } = options;
  const shape = { ...TINY, ...options.shape };
  const architecture = architectures[name];
  const vocabulary = await (options.vocabulary
    ? realVocabulary(options.vocabulary)
    : smallVocabulary(...(options.markup ?? [])));
  const tokens = vocabulary["tokenizer.ggml.tokens"]!.value as string[];
  const settings: Metadata = {
    context_length: count(32_768),
    embedding_length: count(shape.width),
    block_count: count(shape.layers),
    feed_forward_length: count(shape.feedForward),
    "attention.head_count": count(shape.heads),
    "attention.head_count_kv": count(shape.kvHeads),
    "attention.key_length": count(shape.headSize),
    "attention.value_length": count(shape.headSize),
    "attention.layer_norm_rms_epsilon": real(1e-6),
    ...architecture.metadata?.(shape),
  };
  const metadata = {
    "general.architecture": text(name),
    ...Object.fromEntries(Object.entries(settings).map(([key, value]) => [`${name}.${key}`, value])),
    ...vocabulary,
    ...(template !== null && { "tokenizer.chat_template": text(template) }),
    ...options.metadata,
  };

  const shapes = Object.entries({
    token_embd: [shape.width, tokens.length],
    ...(architecture.outer ?? defaultOuter)(shape),
  });
  for (let layer = 0; layer < shape.layers; layer++) {
    for (const [part, sizes] of Object.entries(architecture.layer(shape, layer)))
      shapes.push([`blk.${layer}.${part}`, sizes]);
  }
  const rowScale = (row: number): number => (options.wholeWords && !/^Ġ[a-z]{3,}$/.test(tokens[row]!) ? 0.05 : 1);
  const random = seeded(options.seed ?? 1);
  const tensors = shapes.map(([part, sizes]) => {
    const scale = part === "token_embd" ? rowScale : undefined;
    const format = quantization && formatOf(quantization, part, sizes, shape.layers);
    return format
      ? randomBlocks(`${part}.weight`, sizes, format, random, scale)
      : randomFloats(part, sizes, random, scale);
  });
  return { metadata, tensors };
}

/** A LoRA adapter for the default tiny model, or for one of another width. */
export function randomAdapter(seed: number, width: number = TINY.width): Promise<string> {
  return cachedFile({ adapter: seed, width }, (path) => {
    const random = seeded(seed);
    const metadata = {
      "general.architecture": text("llama"),
      "general.type": text("adapter"),
      "adapter.type": text("lora"),
      "adapter.lora.alpha": real(8),
    };
    const factors = Object.entries({ lora_a: [width, 8], lora_b: [8, TINY.headSize] }).map(([factor, sizes]) => {
      return { ...randomFloats("", sizes, random), name: `blk.0.attn_v.weight.${factor}` };
    });
    return writeGguf(path, metadata, factors);
  });
}

export function randomFloats(
  part: string,
  shape: number[],
  random: () => number,
  rowScale = (_row: number): number => 1,
): EncodedTensor {
  const [columns, ...outer] = shape as [number, ...number[]];
  const rows = outer.reduce((product, size) => product * size, 1);
  const spread = Math.sqrt(12 / columns);
  let draw = (): number => (random() - 0.5) * spread;
  if (part.endsWith("norm")) draw = () => 0.5 + random();
  // Slow decay, so that a recurrent state remembers enough for a test to notice a wrong one.
  if (part.endsWith("ssm_a")) draw = () => -0.01 - 0.02 * random();
  return encode({
    name: /\.bias$|ssm_[ad]$/.test(part) ? part : `${part}.weight`,
    shape,
    quantize: false,
    *values() {
      for (let first = 0; first < rows; first += 512) {
        const values = new Float32Array(Math.min(512, rows - first) * columns);
        for (let row = 0; row * columns < values.length; row++) {
          const scale = rowScale(first + row);
          for (let column = 0; column < columns; column++) values[row * columns + column] = draw() * scale;
        }
        yield values;
      }
    },
  });
}
