import { createHash } from "node:crypto";
import { existsSync } from "node:fs";
import { link, mkdir, readdir, readFile, symlink } from "node:fs/promises";
import { dirname, join, relative, sep } from "node:path";
import { getHFHubCachePath, getRepoFolderName } from "@huggingface/hub";
import { hasCode } from "../core/errors";
import { writeAtomically } from "../core/files";

export interface HubFile {
  path: string;
  size: number;
  /** The SHA-256 of a large file, or the git id of a small one. */
  id: string;
}

/**
 * One repository's folder in the standard Hugging Face cache. The hub client's own cache functions print
 * to stdout, report no progress and write no refs, without which nothing can be opened offline.
 */
export class HubCache {
  readonly #folder: string;

  constructor(repo: string) {
    this.#folder = join(getHFHubCachePath(), getRepoFolderName({ name: repo, type: "model" }));
  }

  /** The commit that `main` was at when last fetched. */
  async commit(): Promise<string | undefined> {
    const ref = join(this.#folder, "refs/main");
    return existsSync(ref) ? (await readFile(ref, "utf8")).trim() : undefined;
  }

  setCommit(commit: string): Promise<void> {
    return writeAtomically(join(this.#folder, "refs/main"), (file) => file.writeFile(commit));
  }

  snapshot(commit: string): string {
    return join(this.#folder, "snapshots", commit);
  }

  converted(commit: string): string {
    return join(this.#folder, "kvchat", `${commit}-Q8_0.gguf`);
  }

  /** It exists if the repository has an image projector, fetched or not. */
  projectorNote(commit: string): string {
    return join(this.#folder, "kvchat", `${commit}.projector`);
  }

  async files(commit: string): Promise<string[]> {
    const folder = this.snapshot(commit);
    const paths = existsSync(folder) ? await readdir(folder, { recursive: true }) : [];
    return paths.filter((path) => existsSync(join(folder, path))).map((path) => path.replaceAll(sep, "/"));
  }

  async add(commit: string, { path, size, id }: HubFile, download: () => AsyncIterable<Uint8Array>): Promise<void> {
    const blob = join(this.#folder, "blobs", id);
    if (!existsSync(blob)) {
      await writeAtomically(blob, async (file) => {
        const hash = id.length === 64 ? createHash("sha256") : createHash("sha1").update(`blob ${size}\0`);
        for await (const chunk of download()) {
          hash.update(chunk);
          await file.writeFile(chunk);
        }
        if (hash.digest("hex") !== id) throw new Error(`${path} arrived damaged or incomplete`);
      });
    }
    const pointer = join(this.snapshot(commit), path);
    await mkdir(dirname(pointer), { recursive: true });
    // Windows reserves symbolic links for administrators.
    const linking =
      process.platform === "win32" ? link(blob, pointer) : symlink(relative(dirname(pointer), blob), pointer);
    await linking.catch((error) => {
      if (!hasCode(error, "EEXIST")) throw error;
    });
  }
}
