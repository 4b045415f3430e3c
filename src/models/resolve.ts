import { expectString } from "../core/checks";
import { hasCode } from "../core/errors";
import type { Progress, ResolveOptions } from "../core/progress";
import { Model, type ModelOptions } from "../llama/model";
import { isHubName } from "../llama/model-file";

/** The GGUF that `source` names, and a hub model's image projector. The hub is asked only for what the cache lacks. */
export async function resolveFiles(
  source: string,
  options: ResolveOptions,
  withProjector: boolean,
): Promise<{ model: string; projector?: string }> {
  if (!isHubName(expectString(source, "the model"))) return { model: source };
  const [{ readHubSource }, { HubCache }, { findCached }] = await Promise.all([
    import("./hub/source.js"),
    import("./hub/cache.js"),
    import("./hub/cached-models.js"),
  ]);
  const { repo, quant } = readHubSource(source);
  const cache = new HubCache(repo);
  const cached = await findCached(cache, quant);
  if (cached && !(withProjector && cached.lacksProjector)) return cached;
  // The HTTP client takes longer to import than all of kvchat.
  const { pull } = await import("./hub/pull.js");
  return pull(cache, quant, { ...options, withProjector }).catch((error) => {
    // Offline, a model that was fetched without its projector still reads text.
    if (cached && hasCode(error, "DOWNLOAD_FAILED")) return cached;
    throw error;
  });
}

export async function resolveModel(source: string, options: ResolveOptions): Promise<string> {
  return (await resolveFiles(source, options, false)).model;
}

export async function openModel(
  source: string,
  options: ModelOptions,
  onProgress: (progress: Progress) => void,
): Promise<Model> {
  const path = await resolveModel(source, { onProgress, signal: options.signal });
  return Model.load(path, { ...options, onProgress: (fraction) => onProgress({ stage: "load", fraction }) });
}
