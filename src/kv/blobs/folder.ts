import { open, rm, rmdir, stat } from "node:fs/promises";
import { dirname, join, resolve } from "node:path";
import { ifMissing, namesIn, readInto, withFile, writeAll, writeAtomically } from "../../core/files";
import { allocateFresh } from "../read-ahead";
import type { BlobInfo, BlobStore } from "./blob-store";

/** Blobs as files. Each appears by rename and never changes, so processes can share the folder without locks. */
export function folderBlobs(path: string, maxBytes: number): BlobStore {
  const root = resolve(path);
  const names = (folder: string): Promise<string[]> => namesIn(join(root, folder));
  const listFolder = async (folder: string, enough?: number): Promise<BlobInfo[]> => {
    const describe = async (name: string): Promise<BlobInfo[]> => {
      const info = await stat(join(root, folder, name)).catch(ifMissing);
      return info ? [{ key: `${folder}/${name}`, bytes: info.size, modifiedAt: info.mtimeMs }] : [];
    };
    return (await Promise.all((await names(folder)).slice(0, enough).map(describe))).flat();
  };
  return {
    maxBytes,
    isLocal: true,
    async list(folder, _signal, enough) {
      if (folder !== undefined) return listFolder(folder, enough);
      const all: BlobInfo[] = [];
      for (const name of await names("")) if (/^[0-9a-f]{32}$/.test(name)) all.push(...(await listFolder(name)));
      return all;
    },
    get: (key, _signal, allocate = allocateFresh) =>
      withFile(open(join(root, key)), async (file) => readInto(file, 0, allocate((await file.stat()).size))),
    put(key, parts) {
      const write = (): Promise<void> =>
        writeAtomically(join(root, key), (file) => writeAll(file, parts), { secret: true, durable: false });
      // The folder may have been emptied and removed just as this began.
      return write().catch((error) => ifMissing(error) ?? write());
    },
    async delete(keys) {
      await Promise.all(keys.map((key) => rm(join(root, key), { force: true })));
      // This fails, as it should, while the folder still holds something.
      for (const folder of new Set(keys.map(dirname))) await rmdir(join(root, folder)).catch(() => {});
    },
  };
}
