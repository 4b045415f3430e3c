import { count, flag, real, reals, text, writeGguf } from "../../src/models/convert/gguf-writer";
import { tinyEngine } from "./engines";
import { png } from "./png";
import { seeded } from "./random";
import { cachedFile, randomFloats } from "./random-model";

export function noise(seed: number, width = 96, height = 64): Buffer {
  const random = seeded(seed);
  return png(width, height, () => [random() * 255, random() * 255, random() * 255]);
}

export function redDisc(width = 640, height = 480): Buffer {
  return png(width, height, (x, y) =>
    Math.hypot(x - width / 2, y - height / 2) < height / 3 ? [220, 20, 20] : [255, 255, 255],
  );
}

export const dataUrl = (bytes: Buffer): string => `data:image/png;base64,${bytes.toString("base64")}`;
export const asking = (data, question = "What is it?") => [
  { type: "image", data },
  { type: "text", text: question },
];

const [WIDTH, TEXT_WIDTH, PATCH, SIZE] = [64, 128, 8, 64];
const PATCHES = [PATCH, PATCH, 3, WIDTH];
const POSITIONS = { "v.position_embd": [WIDTH, (SIZE / PATCH) ** 2], "v.patch_embd.bias": [WIDTH] };
const linear = (name, inputs, outputs) => ({ [name]: [inputs, outputs], [`${name}.bias`]: [outputs] });

/** By projector: its text model, and the tensors that only it has. */
export const VISION_KINDS = {
  /** Tiles, between tokens of the model's own. */
  idefics3: { architecture: "llama", tensors: { ...POSITIONS, "mm.model.fc": [4 * WIDTH, TEXT_WIDTH] } },
  /** An image's cells all attend to each other, within a sliding window. */
  gemma3: {
    architecture: "gemma3",
    tensors: { ...POSITIONS, "mm.input_projection": [TEXT_WIDTH, WIDTH], "mm.soft_emb_norm": [WIDTH] },
  },
  /** M-RoPE: an image has more cells than positions. */
  qwen2vl_merger: {
    architecture: "qwen2vl",
    tensors: {
      "v.patch_embd.weight.1": PATCHES,
      ...linear("mm.0", 4 * WIDTH, 4 * WIDTH),
      ...linear("mm.2", 4 * WIDTH, TEXT_WIDTH),
    },
  },
};

export function randomProjector(kind: string, seed = 1): Promise<string> {
  const shapes = {
    "v.patch_embd": PATCHES,
    ...Object.assign({}, ...["q", "k", "v", "out"].map((name) => linear(`v.blk.0.attn_${name}`, WIDTH, WIDTH))),
    ...linear("v.blk.0.ffn_up", WIDTH, 2 * WIDTH),
    ...linear("v.blk.0.ffn_down", 2 * WIDTH, WIDTH),
    "v.blk.0.ln1": [WIDTH],
    "v.blk.0.ln2": [WIDTH],
    ...VISION_KINDS[kind].tensors,
  };
  const counts = {
    embedding_length: WIDTH,
    feed_forward_length: 2 * WIDTH,
    block_count: 1,
    "attention.head_count": 1,
    projection_dim: TEXT_WIDTH,
    "projector.scale_factor": 2,
    image_size: SIZE,
    patch_size: PATCH,
    preproc_image_size: 2 * SIZE,
  };
  const metadata = {
    "general.architecture": text("clip"),
    "clip.projector_type": text(kind),
    "clip.has_vision_encoder": flag(true),
    "clip.vision.attention.layer_norm_epsilon": real(1e-6),
    "clip.vision.image_mean": reals([0.5, 0.5, 0.5]),
    "clip.vision.image_std": reals([0.5, 0.5, 0.5]),
    ...Object.fromEntries(Object.entries(counts).map(([name, value]) => [`clip.vision.${name}`, count(value)])),
  };
  return cachedFile({ metadata, shapes, seed }, (path) => {
    const random = seeded(seed);
    const tensors = Object.entries(shapes).map(([name, shape]) => {
      const tensor = randomFloats(name, shape as number[], random, () => (shape === PATCHES ? 0.2 : 1));
      return name.endsWith(".weight.1") ? { ...tensor, name } : tensor;
    });
    return writeGguf(path, metadata, tensors);
  });
}

const TILE_MARKS = ["<fake_token_around_image>", "<global-img>"];

export function visionModel(kind: string) {
  const { architecture } = VISION_KINDS[kind];
  return kind === "idefics3"
    ? { architecture, markup: [["<|im_end|>", "<|endoftext|>", "<|im_start|>", ...TILE_MARKS], []] }
    : { architecture };
}

export async function visionEngine(kind = "idefics3", options = {}) {
  return tinyEngine({ projector: await randomProjector(kind), ...options }, visionModel(kind));
}
