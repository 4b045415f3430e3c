import { basename } from "node:path";
import type { MemoryKind, ModelHandle, ModelInfo } from "../../binding/addon";
import { addon } from "../../binding/load";
import { expectOneOf, expectString, is, type Options, optional, readOptions } from "../core/checks";
import { throwIfAborted } from "../core/errors";
import { onAbort } from "../core/signals";
import { readContextOptions } from "./context-options";
import { GPUS, type Gpu, usesGpu } from "./devices";
import { fitsInMemory } from "./memory";
import { explainLoadFailure, requireGguf, requireSoundMetadata, shardsOf } from "./model-file";

export type { MemoryKind };

const adapterOptions = {
  path: is.string(),
  /** Default 1. */
  scale: optional(is.number(-100, 100), 1),
};
export interface LoraAdapter extends Options<typeof adapterOptions> {}

/** An engine takes these too. */
export const weightOptions = {
  /** Insists on this kind of GPU, or on none. Default: whichever the build finds. */
  gpu: optional((gpu: Gpu | false, name) => gpu !== false && expectOneOf(gpu, name, GPUS)),
  /** Layers to put on the GPU. Default: as many as fit beside the KV cache. */
  gpuLayers: optional(is.integer(0)),
  /** LoRA adapters, applied in every context of this model. */
  adapters: optional(is.list(readAdapter), []),
  /**
   * Reads the weights from the file as they are needed, instead of copying them into memory. It is slower, and the
   * file must not change meanwhile. Default: only for a model that does not fit in the free memory.
   */
  mmap: optional(is.boolean),
  /** Receives llama.cpp's log, which is otherwise dropped. */
  logger: optional(is.callback<(line: string) => void>()),
  signal: optional(is.signal),
};

const modelOptions = {
  ...weightOptions,
  /** The context that the GPU must have room for. */
  fitFor: optional(readContextOptions, {}),
  /** Loads the tokenizer and no weights. */
  vocabularyOnly: optional(is.boolean, false),
  /** Called with a fraction from 0 to 1. */
  onProgress: optional(is.callback<(fraction: number) => void>(), () => {}),
};
export interface ModelOptions extends Options<typeof modelOptions> {}

const POLL_MS = 50;

/** The weights and vocabulary of a GGUF file. */
export class Model implements AsyncDisposable {
  /** @internal */
  readonly handle: ModelHandle;
  readonly info: Readonly<ModelInfo>;
  #disposed = false;

  private constructor(
    native: ModelHandle,
    readonly shards: readonly string[],
    readonly adapters: readonly Required<LoraAdapter>[],
    /** Whether the weights are read from the file, not from a copy: see the `mmap` option. */
    readonly mapped: boolean,
    private readonly stopLogging: () => void,
  ) {
    this.handle = native;
    this.info = Object.freeze(addon().modelDescribe(native));
  }

  /** Loads off the event loop. For a split model, `path` may name any shard. */
  static async load(path: string, options: ModelOptions = {}): Promise<Model> {
    const read = readOptions(modelOptions, options, "the model options");
    const { gpuLayers, adapters, vocabularyOnly, logger, onProgress, signal } = read;
    const shards = shardsOf(expectString(path, "the model's path"));
    const onGpu = usesGpu(read.gpu, gpuLayers);
    for (const file of [...shards, ...adapters.map((adapter) => adapter.path)]) await requireGguf(file);
    const parameters = {
      path: shards[0] ?? path,
      gpuLayers: onGpu ? (gpuLayers ?? -1) : 0,
      fitFor: onGpu && gpuLayers === undefined && !vocabularyOnly ? read.fitFor : undefined,
      vocabularyOnly,
      adapters,
      mmap: read.mmap ?? !(await fitsInMemory(shards)),
    };

    const native = addon().modelCreate(logger !== undefined);
    const stopLogging = logger ? poll(() => forwardLog(native, logger)) : () => {};
    const stopListening = onAbort(signal, () => addon().modelCancel(native));
    const stopProgress = poll(() => onProgress(addon().modelProgress(native)));
    try {
      await addon()
        .modelLoad(native, parameters)
        .catch((cause) => {
          if (!signal?.aborted) throw explainLoadFailure(path, cause);
        })
        .finally(stopProgress);
      throwIfAborted(signal, "Loading the model");
      requireSoundMetadata(path, addon().modelDescribe(native).metadata);
      return new Model(native, shards, adapters, parameters.mmap, stopLogging);
    } catch (error) {
      stopLogging();
      addon().modelRelease(native);
      throw error;
    } finally {
      stopListening();
    }
  }

  /** The name of its repository, or else of its file. */
  get name(): string {
    const path = this.shards[0] ?? "";
    return /models--([^/\\]+)/.exec(path)?.[1]?.replace("--", "/") ?? basename(path, ".gguf");
  }

  /** @internal */
  async tensorNames(): Promise<string[]> {
    const lists = await Promise.all(this.shards.map((path) => addon().modelTensorNames(this.handle, path)));
    return lists.join("").split("\n");
  }

  /** The memory is freed once the model's contexts are disposed too. */
  async dispose(): Promise<void> {
    if (this.#disposed) return;
    this.#disposed = true;
    this.stopLogging();
    addon().modelRelease(this.handle);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }
}

function readAdapter(adapter: string | LoraAdapter, name: string): Required<LoraAdapter> {
  return is.options(adapterOptions)(typeof adapter === "string" ? { path: adapter } : adapter, name);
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
