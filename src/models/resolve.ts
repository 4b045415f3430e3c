import { expectString } from "../core/checks";
import type { Progress, ResolveOptions } from "../core/progress";
import { Model, type ModelOptions } from "../llama/model";

/** The path of the GGUF that `source` names, fetched first if need be. */
export async function resolveModel(source: string, options: ResolveOptions): Promise<string> {
  if (!/^hf:/i.test(source)) return source;
  // The hub client takes longer to import than all of kvchat.
  const { resolveHubModel } = await import("./hub.js");
  return resolveHubModel(source, options);
}

/** The image projector that comes with a hub model, fetched first if need be. */
export async function resolveProjector(source: string, options: ResolveOptions): Promise<string | undefined> {
  if (!/^hf:/i.test(expectString(source, "the model"))) return undefined;
  const { resolveHubProjector } = await import("./hub.js");
  return resolveHubProjector(source, options);
}

export async function openModel(
  source: string,
  options: ModelOptions,
  onProgress: (progress: Progress) => void,
): Promise<Model> {
  const path = await resolveModel(expectString(source, "the model"), { onProgress, signal: options.signal });
  return Model.load(path, { ...options, onProgress: (fraction) => onProgress({ stage: "load", fraction }) });
}
