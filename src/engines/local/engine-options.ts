import { invalid, is, neverNull, type Options, optional } from "../../core/checks";
import type { Progress } from "../../core/progress";
import type { BlobStore } from "../../kv/blobs/blob-store";
import { folderBlobs } from "../../kv/blobs/folder";
import { SPARE_SEQUENCES } from "../../kv/cells";
import { computeOptions } from "../../llama/context-options";
import { weightOptions } from "../../llama/model";
import { MAX_GUESSES } from "../../scheduler/speculator";

/** llama.cpp has 256 sequences, and a step keeps a row of logits for each stream and each guess. */
const MAX_PARALLEL = 256 - SPARE_SEQUENCES - MAX_GUESSES;

const cacheOptions = {
  /** The budget for KV state kept in RAM outside the pool. Default: an equal share, among engines, of 1/8 of the memory or 2 GiB. */
  memoryBytes: optional(is.amount(0)),
  /** A folder where KV state outlives the process. Several processes may share it. */
  dir: neverNull(is.string()),
  /** The folder's budget. Default 10 GiB. */
  diskBytes: optional(is.amount(0)),
  /** Another place for the same, such as `s3Cache(…)`. */
  blobs: neverNull(is.having<BlobStore>("list")),
};
export interface CacheOptions extends Options<typeof cacheOptions> {}

export const engineOptions = {
  /** One conversation's window, in tokens. Default: the model's own, up to 32,768, as far as the memory allows. */
  contextSize: optional(is.integer(8)),
  /** How many conversations are live in the KV pool, and so can run, at once. Default 4. */
  parallel: optional(is.integer(1, MAX_PARALLEL), 4),
  /** The tokens that live conversations share. Default: a window for each of `parallel`, as far as the memory allows. */
  poolSize: optional(is.integer(8)),
  /** How many more turns may wait; further ones fail with `QUEUE_FULL`. Default 1024. */
  maxQueue: optional(is.integer(0), 1024),
  /** Replaces the model's own: the name of one built into llama.cpp, Jinja text, or a file that has it. */
  chatTemplate: optional(is.string(2 ** 20)),
  /** A vision model's mmproj file. Default: the one in an `hf:` repository, if any; `false` leaves that alone. */
  projector: optional((given: string | false, name: string) => given !== false && is.string()(given, name)),
  /** Guesses tokens from the conversation's own text, or with a small model. Default true. */
  speculation: optional(readSpeculation, true),
  cache: optional(readCache, {}),
  onProgress: optional(is.callback<(progress: Progress) => void>(), () => {}),
  ...computeOptions,
  ...weightOptions,
};
type Shared = Options<typeof computeOptions & typeof weightOptions>;
export interface EngineOptions extends Shared, Options<typeof engineOptions> {}

function readSpeculation(value: boolean | { draftModel: string }, name: string): typeof value {
  return typeof value === "object" ? is.options({ draftModel: is.string() })(value, name) : is.boolean(value, name);
}

function readCache(
  options: CacheOptions,
  name: string,
): { memoryBytes: number | undefined; blobs: BlobStore | undefined } {
  const { memoryBytes, dir, diskBytes, blobs } = is.options(cacheOptions)(options, name);
  if (blobs && dir !== undefined) throw invalid("either dir or blobs", name, options);
  if (diskBytes !== undefined && !dir) throw invalid("a dir to go with diskBytes", name, options);
  return {
    memoryBytes,
    blobs: dir === undefined ? blobs : folderBlobs(dir, diskBytes ?? 10 * 2 ** 30),
  };
}
