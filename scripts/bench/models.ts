import { resolveModel } from "../../src/models/resolve";
import { randomModel } from "../../test/support/random-model";
import { REAL_MODEL } from "../../test/support/real-model";

const real = (source: string) => (): Promise<string> => resolveModel(source, { onProgress: () => {} });
const random = { quantize: true, wholeWords: true };

/** All are Q8_0. The last two have random weights. */
export const models: Record<string, () => Promise<string>> = {
  "smollm2-135m": real("hf:HuggingFaceTB/SmolLM2-135M-Instruct"),
  "smollm2-360m": real(REAL_MODEL),
  "qwen2.5-0.5b-shape": () =>
    randomModel({
      ...random,
      architecture: "qwen2",
      vocabulary: "qwen2",
      shape: { width: 896, layers: 24, heads: 14, kvHeads: 2, headSize: 64, feedForward: 4864 },
    }),
  "head-128-shape": () =>
    randomModel({
      ...random,
      vocabulary: "gpt-2",
      shape: { width: 1024, layers: 6, heads: 8, kvHeads: 2, headSize: 128, feedForward: 2816 },
    }),
};
