import { existsSync } from "node:fs";
import { KvchatError } from "../../core/errors";
import { writeAtomically } from "../../core/files";
import type { ResolveOptions } from "../../core/progress";
import { conversionFor, convertToGguf } from "../convert/convert";
import { chooseSafetensors } from "../convert/safetensors";
import type { HubCache, HubFile } from "./cache";
import { isConvertible, type ModelFiles, openCommit } from "./cached-models";
import { chooseGguf, chooseProjector, modelGgufs } from "./choose-files";
import { HubClient } from "./client";
import { downloadFiles } from "./download";

export type PullOptions = ResolveOptions & { withProjector: boolean };

/** Fetches what the cache lacks of the repository's latest commit, and converts it if need be. */
export async function pull(cache: HubCache, quant: string | undefined, options: PullOptions): Promise<ModelFiles> {
  await using client = new HubClient(cache.repo, options.signal);
  const { commit, files } = await client.list();
  const paths = files.map(({ path }) => path);
  const download = (wanted: string[]): Promise<void> => {
    const chosen: HubFile[] = files.filter(({ path }) => wanted.includes(path));
    return downloadFiles(client, cache, commit, chosen, options);
  };
  await cache.sweep();
  const [gguf, projector, safetensors] = [chooseGguf(paths, quant), chooseProjector(paths), chooseSafetensors(paths)];
  if (gguf) {
    if (projector) await writeAtomically(cache.projectorNote(commit), (file) => file.writeFile(projector));
    await download(projector && options.withProjector ? [projector, ...gguf] : gguf);
  } else if (safetensors && isConvertible(quant)) {
    if (!existsSync(cache.converted(commit))) await convert(cache, commit, safetensors, download, options);
  } else {
    const offered = modelGgufs(paths).join(", ") || (safetensors ? "safetensors, which convert to Q8_0" : "no model");
    throw new KvchatError("NOT_FOUND", `${cache.repo} has no ${quant ?? "complete"} GGUF. It has ${offered}`);
  }
  await cache.setCommit(commit);
  return openCommit(cache, commit, gguf?.[0]);
}

async function convert(
  cache: HubCache,
  commit: string,
  sources: string[],
  download: (paths: string[]) => Promise<void>,
  options: ResolveOptions,
): Promise<void> {
  const [folder, target] = [cache.pointer(commit), cache.converted(commit)];
  try {
    // Refuses a model that cannot be converted before its weights are downloaded.
    await download(["config.json"]);
    await conversionFor(folder);
    await download(sources);
    await convertToGguf(folder, target, options);
  } catch (error) {
    // Another process may have finished first, and removed the sources.
    if (!existsSync(target)) throw error;
  }
  await cache.release(commit, sources);
}
