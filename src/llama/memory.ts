import { stat } from "node:fs/promises";
import { freemem, totalmem } from "node:os";

/** The rest is left for the KV cache and for other programs. */
const SHARE_FOR_WEIGHTS = 0.8;

/** The machine's memory in bytes, or the container's if that is less. */
export function memoryLimit(): number {
  return Math.min(totalmem(), process.constrainedMemory() || Infinity);
}

/** What this process could take without pushing anything else out. */
export function freeMemory(): number {
  // macOS counts its file cache as used, though it gives that up on demand.
  const free = process.platform === "darwin" ? Infinity : freemem();
  return Math.min(free, memoryLimit() - process.memoryUsage.rss());
}

/** Whether a copy of these files fits beside what is in memory already. */
export async function fitsInMemory(paths: readonly string[]): Promise<boolean> {
  const files = await Promise.all(paths.map((path) => stat(path)));
  return files.reduce((sum, { size }) => sum + size, 0) <= SHARE_FOR_WEIGHTS * freeMemory();
}
