import { mkdirSync, renameSync } from "node:fs";
import { dirname } from "node:path";
import { resolveModel } from "../../src/models/resolve";
import { cachedFile, type RandomModelOptions, randomModel } from "../../test/support/random-model";
import { REAL_EMBEDDER, REAL_MODEL, REAL_VISION_MODEL } from "../../test/support/real-model";
import { stockTool } from "../llama-tools";
import { announce, capture } from "../shell";

const real = (source: string) => (): Promise<string> => resolveModel(source, { onProgress: () => {} });
const random = (options: RandomModelOptions) => (): Promise<string> =>
  randomModel({ quantization: "Q4_K_M", vocabulary: "qwen2", wholeWords: true, ...options });

/** The real SmolLM2-1.7B in Q4_K_M, made by llama-quantize from our Q8_0 conversion. */
export function realSizeModel(): Promise<string> {
  const source = "hf:HuggingFaceTB/SmolLM2-1.7B-Instruct";
  return cachedFile({ source, quantization: "Q4_K_M" }, async (path) => {
    announce(`making a Q4_K_M of ${source}`);
    mkdirSync(dirname(path), { recursive: true });
    capture(stockTool("llama-quantize"), ["--allow-requantize", await real(source)(), `${path}.partial`, "Q4_K_M"]);
    renameSync(`${path}.partial`, path);
  });
}

/** A name that ends in "shape" has random weights. */
export const models: Record<string, () => Promise<string>> = {
  "smollm2-1.7b": realSizeModel,
  "qwen3-4b-shape": random({
    architecture: "qwen3",
    shape: { width: 2560, layers: 36, heads: 32, kvHeads: 8, headSize: 128, feedForward: 9728 },
  }),
  "qwen3.5-2b-shape": random({
    architecture: "qwen35",
    shape: {
      width: 2048,
      layers: 24,
      heads: 8,
      kvHeads: 2,
      headSize: 256,
      feedForward: 6144,
      recurrent: { heads: 16, size: 128, attentionEvery: 4 },
    },
  }),
  "gemma3-1b-shape": random({
    architecture: "gemma3",
    shape: { width: 1152, layers: 26, heads: 4, kvHeads: 1, headSize: 256, feedForward: 6912, slidingWindow: 512 },
  }),
  // The first 6 of Qwen3-30B-A3B's 48 layers.
  "experts-4b-shape": random({
    architecture: "qwen3moe",
    shape: {
      width: 2048,
      layers: 6,
      heads: 32,
      kvHeads: 4,
      headSize: 128,
      feedForward: 768,
      experts: { count: 128, used: 8 },
    },
  }),
  "smollm2-135m": real("hf:HuggingFaceTB/SmolLM2-135M-Instruct"),
  "smolvlm-256m": real(REAL_VISION_MODEL),
  minilm: real(REAL_EMBEDDER),
  "smollm2-360m": real(REAL_MODEL),
  "qwen2.5-0.5b-shape": random({
    quantization: "Q8_0",
    architecture: "qwen2",
    shape: { width: 896, layers: 24, heads: 14, kvHeads: 2, headSize: 64, feedForward: 4864 },
  }),
  "head-128-shape": random({
    quantization: "Q8_0",
    vocabulary: "gpt-2",
    shape: { width: 1024, layers: 6, heads: 8, kvHeads: 2, headSize: 128, feedForward: 2816 },
  }),
};
