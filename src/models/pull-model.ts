import { is, type Options, optional, readOptions } from "../core/checks";
import type { Progress } from "../core/progress";
import { resolveModel } from "./resolve";

const pullOptions = {
  onProgress: optional(is.callback<(progress: Progress) => void>(), () => {}),
  signal: optional(is.signal),
};
export interface PullOptions extends Options<typeof pullOptions> {}

/**
 * The path of the GGUF that `hf:owner/repo[:quant]` names. It is downloaded unless the cache has it.
 *
 * @example
 * const model = await Model.load(await pullModel("hf:HuggingFaceTB/SmolLM2-360M-Instruct"));
 */
export async function pullModel(source: string, options: PullOptions = {}): Promise<string> {
  return resolveModel(source, readOptions(pullOptions, options, "pullModel's options"));
}
