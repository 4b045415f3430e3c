import type { ContextParameters, KvType } from "../../binding/addon";
import { expectBoolean, expectInteger, expectOneOf, expectOptions } from "../core/expect";
import { defaultThreads } from "./threads";

export type { KvType };

export interface ContextOptions {
  /** Cells in the pool that all sequences share; a token takes one. Default 4096. */
  size?: number;
  /** Default 1; at most 256. */
  sequences?: number;
  /** The most tokens in one `decode` or `embed`. Default 512. */
  batchSize?: number;
  /** The most rows of logits from one `decode`. Default: one a sequence. */
  maxOutputs?: number;
  threads?: number;
  /** `"q8_0"` halves the cache at a small loss of precision. Default `"f16"`. */
  kvType?: KvType;
  /** Makes the context serve `embed` instead of `decode`. */
  embeddings?: boolean;
}

export function readContextOptions(options: ContextOptions): ContextParameters {
  const known = ["size", "sequences", "batchSize", "maxOutputs", "threads", "kvType", "embeddings"] as const;
  const { sequences = 1, embeddings = false } = expectOptions(options, "the context options", known);
  const size = expectInteger(options.size ?? 4096, "size", 1);
  const batchSize = options.batchSize ?? Math.min(size, 512);
  return {
    size,
    sequences: embeddings ? 1 : sequences,
    batchSize,
    maxOutputs: embeddings ? batchSize : (options.maxOutputs ?? sequences),
    threads: options.threads ?? defaultThreads(),
    kvType: expectOneOf(options.kvType ?? "f16", "kvType", ["f16", "q8_0"]),
    embeddings: expectBoolean(embeddings, "embeddings"),
  };
}
