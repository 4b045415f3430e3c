import { existsSync } from "node:fs";
import { rm, stat } from "node:fs/promises";
import { KvchatError } from "../../core/errors";
import { ifMissing } from "../../core/files";
import { shardsOf } from "../../llama/model-file";
import { projectorBeside } from "../convert/convert";
import { HubCache } from "./cache";
import { chooseGguf, chooseProjector, isProjector, labelOf } from "./choose-files";
import { readHubSource } from "./source";

export type ModelFiles = {
  model: string;
  projector: string | undefined;
  /** The repository has one, but it has not been fetched. */
  lacksProjector: boolean;
};

export interface CachedModel {
  /** The name that loads or removes it. */
  source: string;
  bytes: number;
  state: "downloaded" | "converted" | "unfinished" | "foreign";
  remove(): Promise<void>;
}

export function isConvertible(quant: string | undefined): boolean {
  return quant === undefined || quant.toUpperCase() === "Q8_0";
}

/** The model, if the cache has all of it. */
export async function findCached(cache: HubCache, quant: string | undefined): Promise<ModelFiles | undefined> {
  for (const commit of await cache.commits()) {
    const [gguf] = chooseGguf(await cache.files(commit), quant) ?? [];
    if (gguf || (isConvertible(quant) && existsSync(cache.converted(commit)))) return openCommit(cache, commit, gguf);
  }
  return undefined;
}

/** The paths of one of a commit's GGUFs, or else of its converted model. */
export async function openCommit(cache: HubCache, commit: string, gguf: string | undefined): Promise<ModelFiles> {
  if (gguf === undefined) {
    const [model, projector] = convertedFiles(cache, commit);
    return { model, projector: existsSync(projector) ? projector : undefined, lacksProjector: false };
  }
  const projector = chooseProjector(await cache.files(commit));
  const lacksProjector = projector === undefined && existsSync(cache.projectorNote(commit));
  return {
    model: cache.pointer(commit, gguf),
    projector: projector && cache.pointer(commit, projector),
    lacksProjector,
  };
}

/** Every GGUF model in the cache, whoever fetched it. */
export async function listModels(): Promise<CachedModel[]> {
  return (await Promise.all((await HubCache.all()).map(modelsIn))).flat();
}

/** Removes one quant, or without one, all that kvchat keeps of a repository. Returns what matched. */
export async function removeModels(source: string): Promise<CachedModel[]> {
  const { repo, quant } = readHubSource(source);
  const cache = new HubCache(repo);
  const all = await modelsIn(cache);
  const isNamed = (model: CachedModel): boolean => model.source.toLowerCase() === `hf:${repo}:${quant}`.toLowerCase();
  const named = quant === undefined ? all : all.filter(isNamed);
  if (named.length === 0) {
    const others =
      all.length > 0
        ? `It has ${all.map((model) => model.source).join(", ")}`
        : '"kvchat models list" shows what it has';
    throw new KvchatError("NOT_FOUND", `The cache has no ${source}. ${others}`);
  }
  for (const model of named) await model.remove();
  // A projector serves every quant, and goes with the last.
  if ((await modelsIn(cache)).length === 0)
    for (const commit of await cache.commits()) await cache.release(commit, await cache.ownFiles(commit));
  await cache.sweep();
  await cache.removeIfEmpty();
  return named;
}

async function modelsIn(cache: HubCache): Promise<CachedModel[]> {
  const models: CachedModel[] = [];
  for (const commit of await cache.commits()) {
    const [whole, own] = [await cache.files(commit), await cache.ownFiles(commit)];
    const describe = async (quant: string, paths: string[], isModel: boolean): Promise<CachedModel> => {
      const isWhole = isModel && paths.every((path) => whole.includes(path));
      const placeOf = async (path: string): Promise<string> =>
        whole.includes(path)
          ? cache.pointer(commit, path)
          : cache.partial((await cache.ownBlob(commit, path)) || "none");
      return {
        source: `hf:${cache.repo}:${quant}`,
        bytes: await sizeOf(await Promise.all(paths.map(placeOf))),
        state: !paths.some((path) => own.includes(path)) ? "foreign" : isWhole ? "downloaded" : "unfinished",
        remove: () => cache.release(commit, paths),
      };
    };
    const ggufs = [...whole, ...own].filter((path) => /\.gguf$/i.test(path) && !isProjector(path));
    const firstShards = [...new Set(ggufs.map((path) => shardsOf(path)[0] ?? path))].sort();
    for (const path of firstShards) models.push(await describe(labelOf(path, firstShards), shardsOf(path), true));
    const sources = own.filter((path) => !/\.gguf$/i.test(path));
    if (sources.length > 0) models.push(await describe("Q8_0", sources, false));
    const converted = convertedFiles(cache, commit);
    if (!existsSync(converted[0])) continue;
    const remove = async (): Promise<void> =>
      void (await Promise.all(converted.map((path) => rm(path, { force: true }))));
    models.push({ source: `hf:${cache.repo}:Q8_0`, bytes: await sizeOf(converted), state: "converted", remove });
  }
  return models;
}

function convertedFiles(cache: HubCache, commit: string): [model: string, projector: string] {
  return [cache.converted(commit), projectorBeside(cache.converted(commit))];
}

async function sizeOf(paths: readonly string[]): Promise<number> {
  const files = await Promise.all(paths.map((path) => stat(path).catch(ifMissing)));
  return files.reduce((sum, file) => sum + (file?.size ?? 0), 0);
}
