import { randomUUID } from "node:crypto";
import { type FileHandle, mkdir, open, readdir, rename, rm } from "node:fs/promises";
import { dirname } from "node:path";
import { setTimeout } from "node:timers/promises";
import { hasCode } from "./errors";

const IN_USE_MS = 10_000;

export interface WriteOptions {
  /** Readable by the owner alone, as are the folders made for it. */
  secret?: boolean;
  /** False for what may be lost in a power cut. */
  durable?: boolean;
}

/** Whoever opens `path`, even after a crash, finds the old file or the whole new one. */
export async function writeAtomically(
  path: string,
  write: (file: FileHandle) => Promise<unknown>,
  { secret = false, durable = true }: WriteOptions = {},
): Promise<void> {
  const firstCreated = await mkdir(dirname(path), { recursive: true, mode: secret ? 0o700 : 0o777 });
  const temporary = `${path}.${randomUUID()}.incomplete`;
  try {
    await withFile(open(temporary, "wx", secret ? 0o600 : 0o666), async (file) => {
      await write(file);
      if (durable) await file.sync();
    });
    await replaceFile(temporary, path);
  } finally {
    await rm(temporary, { force: true });
  }
  if (durable) await syncFolder(dirname(path));
  if (durable && firstCreated) await syncFolder(dirname(firstCreated));
}

/** Windows refuses to replace a file while anyone has it open, as a reader or a virus scanner may for a moment. */
export async function replaceFile(from: string, to: string): Promise<void> {
  const giveUpAt = performance.now() + IN_USE_MS;
  for (let pause = 1; ; pause = Math.min(2 * pause, 100)) {
    try {
      return await rename(from, to);
    } catch (error) {
      const isInUse = process.platform === "win32" && ["EPERM", "EACCES", "EBUSY"].some((code) => hasCode(error, code));
      if (!isInUse || performance.now() > giveUpAt) throw error;
      await setTimeout(pause * Math.random());
    }
  }
}

/** Makes a new name in the folder durable. Windows cannot open a folder, and needs no such step. */
export async function syncFolder(path: string): Promise<void> {
  if (process.platform !== "win32") await withFile(open(path), (handle) => handle.sync());
}

export async function withFile<T>(opening: Promise<FileHandle>, use: (file: FileHandle) => Promise<T>): Promise<T> {
  const file = await opening;
  try {
    return await use(file);
  } finally {
    await file.close();
  }
}

/** Unlike `writev`, this never stops short in silence, as on a full disk. */
export async function writeAll(file: FileHandle, parts: readonly Uint8Array[]): Promise<void> {
  const { bytesWritten } = await file.writev([...parts]);
  let skip = bytesWritten;
  for (const part of parts) {
    if (skip < part.length) await file.writeFile(part.subarray(Math.max(0, skip)));
    skip -= part.length;
  }
}

/** Shorter at the end of the file. The bytes start a buffer of their own. */
export function readRange(file: FileHandle, position: number, length: number): Promise<Buffer<ArrayBuffer>> {
  return readInto(file, position, Buffer.allocUnsafeSlow(length));
}

/** Returns the part of `bytes` that was filled, which is less at the end of the file. */
export async function readInto<Bytes extends Uint8Array>(
  file: FileHandle,
  position: number,
  bytes: Bytes,
): Promise<Bytes> {
  let filled = 0;
  for (let read = 1; read > 0 && filled < bytes.length; filled += read) {
    const length = Math.min(bytes.length - filled, 2 ** 30);
    ({ bytesRead: read } = await file.read(bytes, filled, length, position + filled));
  }
  return bytes.subarray(0, filled) as Bytes;
}

/** For `catch`: a missing file gives undefined. */
export function ifMissing(error: NodeJS.ErrnoException): undefined {
  if (error.code === "ENOENT") return undefined;
  throw error;
}

/** A folder that does not exist has none. */
export async function namesIn(folder: string): Promise<string[]> {
  return (await readdir(folder).catch(ifMissing)) ?? [];
}
