import { existsSync } from "node:fs";
import { join } from "node:path";
import { downloadFile, HUB_URL, HubApiError, listFiles, modelInfo } from "@huggingface/hub";
import { invalid } from "../core/checks";
import { KvchatError, throwIfAborted } from "../core/errors";
import { writeAtomically } from "../core/files";
import type { ResolveOptions } from "../core/progress";
import { chooseGguf, chooseProjector, modelGgufs } from "./choose-files";
import { conversionFor, convertToGguf, projectorBeside } from "./convert/convert";
import { chooseSafetensors } from "./convert/safetensors";
import { HubCache, type HubFile } from "./hub-cache";

const SOURCE = /^hf:(\w[\w.-]*\/\w[\w.-]*)(?::([\w.-]+))?$/i;
/** These come from the server and become paths. */
const HEX_ID = /^[0-9a-f]{40,64}$/;
const ESCAPING_PATH = /(^|\/)\.\.(\/|$)|^\/|[\\:]/;

/** Opens `hf:owner/repo[:quant]` from the cache, and goes online only when it is not there. */
export async function resolveHubModel(source: string, options: ResolveOptions, withProjector = false): Promise<string> {
  const [, repo, quant] = SOURCE.exec(source.trim()) ?? [];
  if (repo === undefined) throw invalid("hf:owner/repo or hf:owner/repo:quant", "the model", source);
  const cache = new HubCache(repo);
  const convertible = quant === undefined || quant.toUpperCase() === "Q8_0";

  const known = await cache.commit();
  if (known !== undefined) {
    const files = await cache.files(known);
    const lacksProjector = withProjector && existsSync(cache.projectorNote(known)) && !chooseProjector(files);
    const cached = !lacksProjector && chooseGguf(files, quant);
    if (cached) return join(cache.snapshot(known), cached[0]!);
    if (convertible && existsSync(cache.converted(known))) return cache.converted(known);
  }

  const remote = new RemoteRepository(repo, cache, options);
  const { commit, files } = await remote.list();
  const paths = files.map(({ path }) => path);
  const only = (wanted: string[]): HubFile[] => files.filter(({ path }) => wanted.includes(path));
  const gguf = chooseGguf(paths, quant);
  if (gguf) {
    const projector = chooseProjector(paths);
    if (projector) await writeAtomically(cache.projectorNote(commit), (file) => file.writeFile(projector));
    await remote.download(commit, [...only(projector && withProjector ? [projector] : []), ...only(gguf)]);
    return join(cache.snapshot(commit), gguf[0]!);
  }
  const safetensors = chooseSafetensors(paths);
  if (!safetensors || !convertible) {
    const offered = modelGgufs(paths).join(", ") || (safetensors ? "safetensors, which convert to Q8_0" : "no model");
    throw new KvchatError("NOT_FOUND", `${repo} has no ${quant ?? "complete"} GGUF. It has ${offered}`);
  }
  // Refuses a model that cannot be converted before its weights are downloaded.
  await remote.download(commit, only(["config.json"]));
  await conversionFor(cache.snapshot(commit));
  await remote.download(commit, only(safetensors));
  await convertToGguf(cache.snapshot(commit), cache.converted(commit), options);
  return cache.converted(commit);
}

export async function resolveHubProjector(source: string, options: ResolveOptions): Promise<string | undefined> {
  const model = await resolveHubModel(source, options, true);
  const cache = new HubCache(SOURCE.exec(source.trim())?.[1] ?? "");
  const commit = (await cache.commit()) ?? "";
  if (model === cache.converted(commit)) return existsSync(projectorBeside(model)) ? projectorBeside(model) : undefined;
  const projector = chooseProjector(await cache.files(commit));
  return projector && join(cache.snapshot(commit), projector);
}

class RemoteRepository {
  readonly #access: { hubUrl: string; accessToken: string | undefined; fetch: typeof fetch };

  constructor(
    private readonly repo: string,
    private readonly cache: HubCache,
    private readonly options: ResolveOptions,
  ) {
    this.#access = {
      hubUrl: process.env.HF_ENDPOINT?.replace(/\/$/, "") || HUB_URL,
      accessToken: process.env.HF_TOKEN || undefined,
      fetch: (input, init) => fetch(input, { ...init, signal: options.signal ?? init?.signal ?? null }),
    };
  }

  list(): Promise<{ commit: string; files: HubFile[] }> {
    return this.#explained(async () => {
      const request = { name: this.repo, revision: "main", ...this.#access };
      const { sha: commit } = await modelInfo({ ...request, additionalFields: ["sha"] });
      if (!HEX_ID.test(commit)) throw new Error("the hub gave no commit id");
      const files: HubFile[] = [];
      for await (const entry of listFiles({ repo: this.repo, revision: commit, recursive: true, ...this.#access })) {
        const id = entry.lfs?.oid ?? entry.oid ?? "";
        const isSafe = HEX_ID.test(id) && !ESCAPING_PATH.test(entry.path);
        if (entry.type === "file" && isSafe) files.push({ path: entry.path, size: entry.size, id });
      }
      return { commit, files };
    });
  }

  download(commit: string, files: HubFile[]): Promise<void> {
    const { onProgress } = this.options;
    const total = files.reduce((sum, { size }) => sum + size, 0);
    let done = 0;
    const request = { repo: this.repo, revision: commit, ...this.#access };
    async function* chunksOf({ path, size, id }: HubFile): AsyncIterable<Uint8Array> {
      // The listing has told us all that the client would ask again, and mirrors answer that request badly.
      const url = `${request.hubUrl}/${request.repo}/resolve/${commit}/${path.split("/").map(encodeURIComponent).join("/")}`;
      const blob = await downloadFile({ path, downloadInfo: { size, etag: id, url }, ...request });
      if (blob === null) throw new Error(`${path} is missing`);
      for await (const chunk of blob.stream()) {
        done += chunk.length;
        onProgress({ stage: "download", fraction: done / total });
        yield chunk;
      }
    }
    return this.#explained(async () => {
      for (const file of files) await this.cache.add(commit, file, () => chunksOf(file));
      await this.cache.setCommit(commit);
    });
  }

  async #explained<T>(work: () => Promise<T>): Promise<T> {
    try {
      if (/^(1|true|yes|on)$/i.test(process.env.HF_HUB_OFFLINE ?? "")) throw new Error("HF_HUB_OFFLINE is set");
      return await work();
    } catch (cause) {
      throwIfAborted(this.options.signal, "The download");
      if (cause instanceof HubApiError && [401, 403, 404].includes(cause.statusCode)) {
        const advice = "Check the name; a private or gated model needs HF_TOKEN";
        const message = `Hugging Face has no ${this.repo} for you (${cause.statusCode}). ${advice}`;
        throw new KvchatError("NOT_FOUND", message, { cause });
      }
      const reason = ((cause as Error).cause as Error | undefined)?.message ?? (cause as Error).message;
      const message = `${this.repo} is not cached and cannot be downloaded: ${reason}`;
      throw new KvchatError("DOWNLOAD_FAILED", message, { cause });
    }
  }
}
