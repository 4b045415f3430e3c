import { totalmem } from "node:os";
import type { KvType } from "../../binding/addon";
import { SPARE_SEQUENCES } from "../cache/cells";
import { SEGMENT_TOKENS } from "../cache/prefix-cache";
import { KvchatError, throwIfAborted } from "../errors";
import { expectFunction, expectInteger, expectOptions, expectSignal, expectString } from "../expect";
import type { Progress } from "../models/progress";
import { resolveModel } from "../models/resolve";
import { ChatTemplate } from "../native/chat-template";
import { Context } from "../native/context";
import { Model, type ModelOptions } from "../native/model";
import { LocalEngine } from "./local-engine";

export interface CacheOptions {
  /** The budget for KV state kept in RAM outside the pool. Default: 1/8 of the memory, at most 2 GiB. */
  memoryBytes?: number;
}

export interface EngineOptions extends Pick<ModelOptions, "gpuLayers" | "adapters" | "logger" | "signal"> {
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
  cache?: CacheOptions;
  onProgress?: (progress: Progress) => void;
}

const OPTION_NAMES = [
  "contextSize",
  "parallel",
  "poolSize",
  "maxQueue",
  "threads",
  "kvType",
  "chatTemplate",
  "cache",
  "onProgress",
  "gpuLayers",
  "adapters",
  "logger",
  "signal",
] as const;
const MAX_PARALLEL = 256 - SPARE_SEQUENCES;

/**
 * Loads a GGUF file, or `hf:owner/repo[:quant]` from Hugging Face.
 *
 * @example
 * const engine = await loadEngine("model.gguf", { contextSize: 8192 });
 */
export async function loadEngine(source: string, options: EngineOptions = {}): Promise<LocalEngine> {
  const { gpuLayers, adapters, logger, threads, kvType } = expectOptions(options, "the engine options", OPTION_NAMES);
  const signal = expectSignal(options.signal);
  const onProgress = expectFunction(options.onProgress ?? (() => {}), "onProgress");
  const parallel = expectInteger(options.parallel ?? 4, "parallel", 1, MAX_PARALLEL);
  const maxQueue = expectInteger(options.maxQueue ?? 1024, "maxQueue", 0);
  const cache = expectOptions(options.cache ?? {}, "cache", ["memoryBytes"]);
  const memoryBytes = expectInteger(cache.memoryBytes ?? defaultMemoryBytes(), "cache.memoryBytes", 0, 2 ** 53);

  const path = await resolveModel(expectString(source, "the model"), { onProgress, signal });
  const onLoad = (fraction: number): void => onProgress({ stage: "load", fraction });
  const model = await Model.load(path, { gpuLayers, adapters, logger, signal, onProgress: onLoad });
  try {
    if (!model.info.generatesText) {
      throw new KvchatError(
        "INVALID_MODEL",
        `${path} is not a chat model: ${model.info.description} does not generate text`,
      );
    }
    const template = await ChatTemplate.load(model, options.chatTemplate);
    const trained = model.info.trainedContextSize;
    const contextSize = expectInteger(options.contextSize ?? Math.min(4096, trained), "contextSize", 8, trained);
    const pool = options.poolSize ?? contextSize * (options.parallel ?? 1);
    const size = expectInteger(pool, "poolSize", contextSize) + SEGMENT_TOKENS;
    throwIfAborted(signal, "Loading the model");
    const context = await Context.create(model, { size, sequences: parallel + SPARE_SEQUENCES, threads, kvType });
    return new LocalEngine(model, context, template, { contextSize, maxQueue, memoryBytes });
  } catch (error) {
    await model.dispose();
    throw error;
  }
}

function defaultMemoryBytes(): number {
  return Math.floor(Math.min(2 ** 31, totalmem() / 8, (process.constrainedMemory() || Infinity) / 8));
}
