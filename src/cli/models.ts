import { parseArgs } from "node:util";
import { KvchatError } from "../core/errors";
import { HubCache } from "../models/hub/cache";
import { type CachedModel, listModels, removeModels } from "../models/hub/cached-models";
import { cacheFolder } from "../models/hub/environment";
import { readHubSource } from "../models/hub/source";
import { megabytes, note, printable, progressPrinter } from "./terminal";

export const usage = `Usage: kvchat models list
       kvchat models pull hf:owner/repo[:quant]…
       kvchat models rm hf:owner/repo[:quant]…

list  shows the GGUF models in the Hugging Face cache.
pull  fetches a model, or its latest version, and prints its path.
rm    removes one quant, or all of a repository. Files that another tool fetched stay.`;

const STATES = { downloaded: "", converted: "converted", unfinished: "unfinished", foreign: "fetched by another tool" };

export async function run(args: string[]): Promise<void> {
  const [action = "list", ...sources] = parseArgs({ args, allowPositionals: true }).positionals;
  if (action === "list" && sources.length === 0) return list();
  if (!["pull", "rm"].includes(action) || sources.length === 0) throw new KvchatError("INVALID_ARGUMENT", usage);
  // A mistyped name is refused before anything is done.
  sources.forEach(readHubSource);
  for (const source of sources) await (action === "pull" ? pullLatest(source) : remove(source));
}

async function list(): Promise<void> {
  const models = await listModels();
  if (models.length === 0) return note(`There are no models in ${cacheFolder()}`);
  const width = Math.max(...models.map(({ source }) => source.length));
  for (const { source, bytes, state } of models)
    console.log(printable(`${source.padEnd(width)}  ${megabytes(bytes).padStart(11)}  ${STATES[state]}`.trimEnd()));
}

async function pullLatest(source: string): Promise<void> {
  const { pull } = await import("../models/hub/pull.js");
  const { repo, quant } = readHubSource(source);
  const { model } = await pull(new HubCache(repo), quant, { onProgress: progressPrinter(), withProjector: true });
  console.log(printable(model));
}

async function remove(source: string): Promise<void> {
  const isForeign = ({ state }: CachedModel): boolean => state === "foreign";
  const models = await removeModels(source);
  for (const model of models.filter((each) => !isForeign(each)))
    console.log(printable(`Removed ${model.source}, ${megabytes(model.bytes)}`));
  const left = models.filter(isForeign).map((model) => model.source);
  if (left.length === 0) return;
  const folder = new HubCache(readHubSource(source).repo).folder;
  const message = `Left ${left.join(", ")}, which kvchat has no record of fetching. It is in ${folder}`;
  if (left.length === models.length) throw new KvchatError("UNSUPPORTED", message);
  note(message);
}
