import { createHash } from "node:crypto";
import { constants, createReadStream, existsSync } from "node:fs";
import { mkdir, open, rm, stat } from "node:fs/promises";
import { dirname } from "node:path";
import { ifMissing, replaceFile, withFile } from "../../core/files";
import type { ResolveOptions } from "../../core/progress";
import type { HubCache, HubFile } from "./cache";
import { type HubClient, Refusal } from "./client";

/** About half a minute without a new byte. */
const ATTEMPTS = 8;

/** Brings files into the cache. A transfer that breaks off goes on from there, in this process or the next. */
export async function downloadFiles(
  client: HubClient,
  cache: HubCache,
  commit: string,
  wanted: readonly HubFile[],
  { onProgress }: ResolveOptions,
): Promise<void> {
  const files = wanted.filter(({ path }) => !existsSync(cache.pointer(commit, path)));
  const total = files.reduce((sum, { size }) => sum + size, 0);
  let done = 0;
  for (const file of files) {
    const report = (bytes: number): void => onProgress({ stage: "download", fraction: (done + bytes) / total });
    let furthest = 0;
    await client.retrying(ATTEMPTS, async (gotFurther) => {
      await cache.claim(commit, file);
      const onBytes = (bytes: number): void => {
        if (bytes > furthest) gotFurther();
        furthest = Math.max(furthest, bytes);
        report(bytes);
      };
      // Another process may have finished the same file, and taken the partial one away.
      await fetchBlob(client, cache, commit, file, onBytes).catch((error) => {
        if (!existsSync(cache.blob(file.id))) throw error;
      });
      await cache.link(commit, file);
    });
    done += file.size;
  }
}

/** It needs no lock: processes that fetch one file write the same bytes to the same places, and leave no gap. */
async function fetchBlob(
  client: HubClient,
  cache: HubCache,
  commit: string,
  file: HubFile,
  onBytes: (bytes: number) => void,
): Promise<void> {
  const [blob, partial] = [cache.blob(file.id), cache.partial(file.id)];
  if (existsSync(blob)) return;
  for (const path of [blob, partial]) await mkdir(dirname(path), { recursive: true });
  const kept = (await stat(partial).catch(ifMissing))?.size ?? 0;
  await withFile(open(partial, constants.O_WRONLY | constants.O_CREAT), async (handle) => {
    if (kept >= file.size) return;
    const { start, chunks } = await client.read(commit, file.path, kept);
    let position = start;
    for await (const chunk of chunks) {
      for (let at = 0; at < chunk.length; )
        at += (await handle.write(chunk, at, chunk.length - at, position + at)).bytesWritten;
      position += chunk.length;
      if (position > file.size) return;
      onBytes(position);
    }
    if (position < file.size) throw new Error(`${file.path} broke off after ${position} of ${file.size} bytes`);
    await handle.sync();
  });
  if ((await idOf(partial, file)) === file.id) return replaceFile(partial, blob);
  await rm(partial, { force: true });
  // What was kept from before may be at fault, so that case gets one more try.
  throw new (kept > 0 ? Error : Refusal)(`${file.path} arrived damaged`);
}

async function idOf(path: string, { id, size }: HubFile): Promise<string> {
  const hash = id.length === 64 ? createHash("sha256") : createHash("sha1").update(`blob ${size}\0`);
  for await (const chunk of createReadStream(path, { highWaterMark: 2 ** 21 })) hash.update(chunk);
  return hash.digest("hex");
}
