import { expectFunction, expectInteger, expectOptions, expectString, invalid } from "../../core/expect";
import type { Progress } from "../../core/progress";
import type { BlobStore } from "../../kv/blobs/blob-store";
import { folderBlobs } from "../../kv/blobs/folder";
import type { KvType } from "../../llama/context-options";
import { memoryLimit } from "../../llama/memory";
import type { ModelOptions } from "../../llama/model";

export interface CacheOptions {
  /** The budget for KV state kept in RAM outside the pool. Default: 1/8 of the memory, at most 2 GiB. */
  memoryBytes?: number;
  /** A folder where KV state outlives the process. Several processes may share it. */
  dir?: string;
  /** The folder's budget. Default 10 GiB. */
  diskBytes?: number;
  /** Another place for the same, such as `s3Cache(…)`. */
  blobs?: BlobStore;
}

export interface EngineOptions
  extends Pick<ModelOptions, "gpu" | "gpuLayers" | "adapters" | "mmap" | "logger" | "signal"> {
  /** One conversation's window, in tokens. Default: 4096, or what the model was trained on if less. */
  contextSize?: number;
  /** How many conversations are live in the KV pool, and so can run, at once. Default 4. */
  parallel?: number;
  /** The tokens that live conversations share. Default: a window for each of `parallel` if that is given, else one. */
  poolSize?: number;
  /** How many more turns may wait; further ones fail with `QUEUE_FULL`. Default 1024. */
  maxQueue?: number;
  /** Default: the physical cores that this process may use. */
  threads?: number;
  kvType?: KvType;
  /** Replaces the model's own: the name of one built into llama.cpp, or Jinja text. */
  chatTemplate?: string;
  /** Guesses tokens from the conversation's own text, or with a small model. Default true. */
  speculation?: boolean | { draftModel: string };
  cache?: CacheOptions;
  onProgress?: (progress: Progress) => void;
}

export const engineOptionNames: readonly (keyof EngineOptions)[] = [
  "contextSize",
  "parallel",
  "poolSize",
  "maxQueue",
  "threads",
  "kvType",
  "chatTemplate",
  "speculation",
  "cache",
  "onProgress",
  "gpu",
  "gpuLayers",
  "adapters",
  "mmap",
  "logger",
  "signal",
];

export function readCacheOptions(options: CacheOptions = {}): { memoryBytes: number; blobs: BlobStore | undefined } {
  const { dir, diskBytes, blobs } = expectOptions(options, "cache", ["memoryBytes", "dir", "diskBytes", "blobs"]);
  const bytes = (value: number, name: string): number => expectInteger(value, name, 0, Number.MAX_SAFE_INTEGER);
  if (blobs !== undefined) expectFunction(blobs?.list, "cache.blobs.list");
  if (blobs !== undefined && dir !== undefined) throw invalid("either dir or blobs", "cache", options);
  if (diskBytes !== undefined && !dir) throw invalid("a dir to go with diskBytes", "cache", options);
  return {
    memoryBytes: bytes(options.memoryBytes ?? Math.floor(Math.min(2 ** 31, memoryLimit() / 8)), "cache.memoryBytes"),
    blobs:
      dir === undefined
        ? blobs
        : folderBlobs(expectString(dir, "cache.dir"), bytes(diskBytes ?? 10 * 2 ** 30, "cache.diskBytes")),
  };
}
