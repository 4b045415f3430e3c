import type { ContextParameters } from "../../binding/addon";
import { is, type Options, optional, readOptions } from "../core/checks";
import { defaultThreads } from "./threads";

/** An engine takes these too. */
export const computeOptions = {
  /** Default: the physical cores that this process may use, in one pool on which all its models take turns. */
  threads: optional(is.integer(1, 512)),
  /** `"q8_0"` halves the cache at a small loss of precision. Default `"f16"`. */
  kvType: optional(is.oneOf(["f16", "q8_0"]), "f16"),
};

const contextOptions = {
  /** Cells in the pool that all sequences share; a token takes one. Default 4096. */
  size: optional(is.integer(1), 4096),
  /** Default 1; at most 256. */
  sequences: optional(is.integer(1, 256), 1),
  /** The most tokens in one `decode` or `embed`. Default 512. */
  batchSize: optional(is.integer(1)),
  /** The most rows of logits from one `decode`. Default: one a sequence. */
  maxOutputs: optional(is.integer(1)),
  /** How many tokens `remove` can take back from recurrent layers, after a run of at most one more. Default 0. */
  rollback: optional(is.integer(0, 64), 0),
  ...computeOptions,
  /** Makes the context serve `embed` instead of `decode`. */
  embeddings: optional(is.boolean, false),
  /** Like `embeddings`, for a reranker: each vector is one score. */
  ranks: optional(is.boolean, false),
};
export interface ContextOptions extends Options<typeof contextOptions> {}

export function readContextOptions(options: ContextOptions): ContextParameters {
  const read = readOptions(contextOptions, options, "the context options");
  const { size, sequences, batchSize = Math.min(size, 512), maxOutputs = sequences, threads = defaultThreads() } = read;
  const common = { ...read, threads, sharesThreads: read.threads === undefined };
  if (!read.embeddings && !read.ranks) return { ...common, batchSize, maxOutputs };
  // llama.cpp's pooling fails on a batch that the sequences do not divide.
  const rounded = Math.ceil(batchSize / sequences) * sequences;
  return { ...common, embeddings: true, size: size + rounded - batchSize, batchSize: rounded, maxOutputs: rounded };
}
