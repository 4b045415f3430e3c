import type { GenerationOptions } from "../../core/generation-options";
import { samplingOptions } from "../../core/generation-options";

const KEYS = {
  temperature: "temp",
  topK: "top_k",
  topP: "top_p",
  minP: "min_p",
  repeatPenalty: "penalty_repeat",
  penaltyWindow: "penalty_last_n",
} as const;

/** What the model's makers recommend in its GGUF. A value outside the option's range is passed over. */
export function samplingDefaults(metadata: Record<string, string>): GenerationOptions {
  const read = (key: string): number => Number.parseFloat(metadata[`general.sampling.${key}`] ?? "");
  const xtc = { probability: read("xtc_probability"), threshold: read("xtc_threshold") || undefined };
  const found = [...Object.entries(KEYS).map(([name, key]) => [name, read(key)] as const), ["xtc", xtc] as const];
  const isValid = ([name, value]: (typeof found)[number]): boolean => {
    try {
      return samplingOptions[name as keyof typeof KEYS](value as number, name) !== undefined;
    } catch {
      return false;
    }
  };
  return Object.fromEntries(found.filter(isValid));
}
