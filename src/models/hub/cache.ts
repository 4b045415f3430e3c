import { existsSync } from "node:fs";
import { link, mkdir, readdir, readFile, readlink, rm, rmdir, stat, symlink } from "node:fs/promises";
import { basename, dirname, join, relative, sep } from "node:path";
import { hasCode } from "../../core/errors";
import { ifMissing, namesIn, writeAtomically } from "../../core/files";
import { cacheFolder } from "./environment";

export interface HubFile {
  path: string;
  size: number;
  /** The SHA-256 of a large file, or the git id of a small one. */
  id: string;
}

/** The temporary files of `writeAtomically`. Other tools name theirs differently. */
const UNFINISHED = /\.[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\.incomplete$/;
const ABANDONED_MS = 3_600_000;

/**
 * One repository's folder in the standard Hugging Face cache, which other tools share. A file is a blob, named by its
 * hash, and a pointer to that in the snapshot of a commit. The subfolder `kvchat` has converted models, partial downloads,
 * and a receipt for each pointer that kvchat made. A receipt holds the blob's id if kvchat fetched that too.
 */
export class HubCache {
  readonly folder: string;

  constructor(readonly repo: string) {
    this.folder = join(cacheFolder(), `models--${repo.replace("/", "--")}`);
  }

  static async all(): Promise<HubCache[]> {
    const repos = (await namesIn(cacheFolder())).flatMap((name) => /^models--(.+?--.+)$/.exec(name)?.[1] ?? []);
    return repos.sort().map((name) => new HubCache(name.replace("--", "/")));
  }

  /** Those that have files here. The one that `main` was at when last fetched comes first. */
  async commits(): Promise<string[]> {
    const main = await readFile(join(this.folder, "refs/main"), "utf8").catch(ifMissing);
    const own = (await namesIn(join(this.folder, "kvchat"))).flatMap(
      (name) => /^(\w+)-Q8_0\.gguf$/.exec(name)?.[1] ?? [],
    );
    return [...new Set([main?.trim() ?? [], await namesIn(this.#receipts), own].flat())];
  }

  setCommit(commit: string): Promise<void> {
    return writeAtomically(join(this.folder, "refs/main"), (file) => file.writeFile(commit));
  }

  pointer(commit: string, path: string = ""): string {
    return join(this.folder, "snapshots", commit, path);
  }

  blob(id: string): string {
    return join(this.folder, "blobs", id);
  }

  partial(id: string = ""): string {
    return join(this.folder, "kvchat/partial", id);
  }

  converted(commit: string): string {
    return join(this.folder, "kvchat", `${commit}-Q8_0.gguf`);
  }

  /** It exists if the repository has an image projector, fetched or not. */
  projectorNote(commit: string): string {
    return join(this.folder, "kvchat", `${commit}.projector`);
  }

  /** The whole files of a snapshot. */
  async files(commit: string): Promise<string[]> {
    return (await filesUnder(this.pointer(commit))).filter((path) => existsSync(this.pointer(commit, path)));
  }

  /** The files of a snapshot that kvchat fetched, or began to. */
  ownFiles(commit: string): Promise<string[]> {
    return filesUnder(join(this.#receipts, commit));
  }

  /** The id of the blob that kvchat fetched for a file; empty if it fetched none. */
  async ownBlob(commit: string, path: string): Promise<string> {
    return (await readFile(join(this.#receipts, commit, path), "utf8").catch(ifMissing)) ?? "";
  }

  /** Comes before fetching a file, so that no crash leaves a file of kvchat's without a receipt. */
  async claim(commit: string, { path, id }: HubFile): Promise<void> {
    const isOwn = !existsSync(this.blob(id)) || (await this.#ownBlobs()).includes(id);
    await writeAtomically(join(this.#receipts, commit, path), (file) => file.writeFile(isOwn ? id : ""));
  }

  async link(commit: string, { path, id }: HubFile): Promise<void> {
    const [pointer, blob] = [this.pointer(commit, path), this.blob(id)];
    await mkdir(dirname(pointer), { recursive: true });
    // Windows reserves symbolic links for administrators.
    const linking =
      process.platform === "win32" ? link(blob, pointer) : symlink(relative(dirname(pointer), blob), pointer);
    await linking.catch((error) => {
      if (!hasCode(error, "EEXIST")) throw error;
    });
  }

  /** Removes those of the files that kvchat fetched. A blob stays while any snapshot points to it. */
  async release(commit: string, paths: readonly string[]): Promise<void> {
    for (const path of (await this.ownFiles(commit)).filter((each) => paths.includes(each))) {
      const id = await this.ownBlob(commit, path);
      await rm(this.pointer(commit, path), { force: true });
      if (id) await rm(this.partial(id), { force: true });
      if (id && !(await this.#isPointedTo(id))) await rm(this.blob(id), { force: true });
      await rm(join(this.#receipts, commit, path), { force: true });
    }
  }

  /** Removes what a killed process was writing, once it has lain for a while. */
  async sweep(): Promise<void> {
    for (const path of (await filesUnder(this.folder)).filter((each) => UNFINISHED.test(each))) {
      const { mtimeMs = Infinity } = (await stat(join(this.folder, path)).catch(ifMissing)) ?? {};
      if (mtimeMs < Date.now() - ABANDONED_MS) await rm(join(this.folder, path), { force: true });
    }
  }

  /** Removes the repository's folder if nothing is left but notes about files that are gone. */
  async removeIfEmpty(): Promise<void> {
    const files = await filesUnder(this.folder);
    if (!files.every((path) => /^(refs\/main|kvchat\/\w+\.projector)$/.test(path))) return;
    for (const path of files) await rm(join(this.folder, path), { force: true });
    // Folder by folder, since another process may have just put a file in one.
    const folders = ["", ...((await readdir(this.folder, { recursive: true }).catch(ifMissing)) ?? [])];
    for (const path of folders.sort((a, b) => b.length - a.length))
      await rmdir(join(this.folder, path)).catch(() => {});
  }

  get #receipts(): string {
    return join(this.folder, "kvchat/receipts");
  }

  async #ownBlobs(): Promise<string[]> {
    const receipts = await filesUnder(this.#receipts);
    return Promise.all(receipts.map((path) => this.ownBlob("", path)));
  }

  /** A hard link needs no such care, as it keeps its bytes. */
  async #isPointedTo(id: string): Promise<boolean> {
    const pointers = await filesUnder(this.pointer(""));
    const targets = await Promise.all(pointers.map((path) => readlink(this.pointer("", path)).catch(() => "")));
    return targets.some((target) => basename(target) === id);
  }
}

/** Relative paths with forward slashes, as the hub has them. */
async function filesUnder(folder: string): Promise<string[]> {
  const entries = (await readdir(folder, { recursive: true, withFileTypes: true }).catch(ifMissing)) ?? [];
  const files = entries.filter((entry) => !entry.isDirectory());
  return files.map(({ parentPath, name }) => relative(folder, join(parentPath, name)).replaceAll(sep, "/"));
}
