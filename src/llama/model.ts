import type { MemoryKind, ModelHandle, ModelInfo } from "../../binding/addon";
import { addon } from "../../binding/load";
import { throwIfAborted } from "../core/errors";
import {
  expectArray,
  expectBoolean,
  expectFunction,
  expectInteger,
  expectNumber,
  expectOptions,
  expectSignal,
  expectString,
} from "../core/expect";
import { onAbort } from "../core/lifetime";
import { type ContextOptions, readContextOptions } from "./context-options";
import { type Gpu, usesGpu } from "./devices";
import { fitsInMemory } from "./memory";
import { explainLoadFailure, requireGguf, shardsOf } from "./model-file";

export type { MemoryKind };

export interface LoraAdapter {
  path: string;
  /** Default 1. */
  scale?: number;
}

export interface ModelOptions {
  /** Insists on this kind of GPU, or on none. Default: whichever the build finds. */
  gpu?: Gpu | false;
  /** Layers to put on the GPU. Default: as many as fit beside `fitFor`. */
  gpuLayers?: number;
  /** The context that the GPU must have room for. */
  fitFor?: ContextOptions;
  /** LoRA adapters, applied in every context of this model. */
  adapters?: readonly (string | LoraAdapter)[];
  /**
   * Reads the weights from the file as they are needed, instead of copying them into memory. It is slower, and the
   * file must not change meanwhile. Default: only for a model that does not fit in the free memory.
   */
  mmap?: boolean;
  /** Loads the tokenizer and no weights. */
  vocabularyOnly?: boolean;
  /** Called with a fraction from 0 to 1. */
  onProgress?: (fraction: number) => void;
  /** Receives llama.cpp's log, which is otherwise dropped. */
  logger?: (line: string) => void;
  signal?: AbortSignal;
}

const POLL_MS = 50;

/** The weights and vocabulary of a GGUF file. */
export class Model implements AsyncDisposable {
  /** @internal */
  readonly handle: ModelHandle;
  readonly info: Readonly<ModelInfo>;
  readonly #stopLogging: () => void;
  #disposed = false;

  private constructor(
    native: ModelHandle,
    readonly shards: readonly string[],
    readonly adapters: readonly Required<LoraAdapter>[],
    /** Whether the weights are read from the file, not from a copy: see the `mmap` option. */
    readonly mapped: boolean,
    stopLogging: () => void,
  ) {
    this.handle = native;
    this.info = Object.freeze(addon().modelDescribe(native));
    this.#stopLogging = stopLogging;
  }

  /** Loads off the event loop. For a split model, `path` may name any shard. */
  static async load(path: string, options: ModelOptions = {}): Promise<Model> {
    const known = [
      "gpu",
      "gpuLayers",
      "fitFor",
      "adapters",
      "mmap",
      "vocabularyOnly",
      "onProgress",
      "logger",
      "signal",
    ] as const;
    const { gpuLayers, vocabularyOnly = false, logger } = expectOptions(options, "the model options", known);
    const onProgress = expectFunction(options.onProgress ?? (() => {}), "onProgress");
    const signal = expectSignal(options.signal);
    const shards = shardsOf(expectString(path, "the model's path"));
    if (gpuLayers !== undefined) expectInteger(gpuLayers, "gpuLayers", 0);
    const onGpu = usesGpu(options.gpu, gpuLayers);
    const parameters = {
      path: shards[0]!,
      gpuLayers: onGpu ? (gpuLayers ?? -1) : 0,
      fitFor:
        onGpu && gpuLayers === undefined && !vocabularyOnly ? readContextOptions(options.fitFor ?? {}) : undefined,
      vocabularyOnly: expectBoolean(vocabularyOnly, "vocabularyOnly"),
      adapters: expectArray(options.adapters ?? [], "adapters").map(readAdapter),
    };
    for (const file of [...shards, ...parameters.adapters.map((adapter) => adapter.path)]) await requireGguf(file);
    const mmap = expectBoolean(options.mmap ?? !(await fitsInMemory(shards)), "mmap");

    const native = addon().modelCreate(logger !== undefined && Boolean(expectFunction(logger, "logger")));
    const stopLogging = logger ? poll(() => forwardLog(native, logger)) : () => {};
    const stopListening = onAbort(signal, () => addon().modelCancel(native));
    const stopProgress = poll(() => onProgress(addon().modelProgress(native)));
    try {
      await addon()
        .modelLoad(native, { ...parameters, mmap })
        .catch((cause) => {
          if (!signal?.aborted) throw explainLoadFailure(path, cause);
        })
        .finally(stopProgress);
      throwIfAborted(signal, "Loading the model");
      return new Model(native, shards, parameters.adapters, mmap, stopLogging);
    } catch (error) {
      stopLogging();
      addon().modelRelease(native);
      throw error;
    } finally {
      stopListening();
    }
  }

  /** The memory is freed once the model's contexts are disposed too. */
  async dispose(): Promise<void> {
    if (this.#disposed) return;
    this.#disposed = true;
    this.#stopLogging();
    addon().modelRelease(this.handle);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }
}

function readAdapter(adapter: string | LoraAdapter): Required<LoraAdapter> {
  const { path, scale = 1 } =
    typeof adapter === "string" ? { path: adapter } : expectOptions(adapter, "an adapter", ["path", "scale"]);
  return { path: expectString(path, "an adapter's path"), scale: expectNumber(scale, "an adapter's scale", -100, 100) };
}

function forwardLog(native: ModelHandle, logger: (line: string) => void): void {
  for (const line of addon().modelTakeLog(native).split("\n")) if (line) logger(line);
}

/** Calls back now and then, and one last time when the result is called. */
function poll(callback: () => void): () => void {
  const read = (): void => {
    try {
      callback();
    } catch (error) {
      // In a timer it would end the process.
      process.emitWarning(error as Error);
    }
  };
  const timer = setInterval(read, POLL_MS).unref();
  return () => {
    clearInterval(timer);
    read();
  };
}
