import type { parseArgs } from "node:util";
import { KvchatError } from "../core/errors";
import type { EngineOptions } from "../engines/local/engine-options";
import { loadEngine } from "../engines/local/load-engine";
import type { LocalEngine } from "../engines/local/local-engine";
import { numberFlag, text, toggle } from "./flags";
import { note, progressPrinter } from "./terminal";

export const engineFlags = {
  model: text("SOURCE", "A GGUF file, or hf:owner/repo[:quant]"),
  projector: text("FILE", "A vision model's mmproj file (found by itself for hf:)"),
  "context-size": text("N", "A conversation's window in tokens (the model's own, up to 32768, if that fits)"),
  parallel: text("N", "Conversations live at once (4)"),
  threads: text("N", "Compute threads (the physical cores)"),
  "gpu-layers": text("N", "Layers on the GPU (as many as fit)"),
  "kv-type": text("TYPE", "f16 or q8_0 (f16)"),
  "chat-template": text("TEXT", "A built-in template's name, a file, or Jinja text"),
  "cache-dir": text("DIR", "Keeps KV state there, to resume warm after a restart"),
  "cache-memory": text("BYTES", "The budget of the RAM tier (1/8 of the memory, at most 2 GiB)"),
  lora: { ...text("FILE", "A LoRA adapter; may be repeated"), multiple: true as const },
  mmap: toggle("Map the weights instead of copying them (default: only if they do not fit)"),
  verbose: toggle("Show llama.cpp's log"),
};

type EngineValues = ReturnType<typeof parseArgs<{ options: typeof engineFlags }>>["values"];

export function loadEngineFromFlags(values: EngineValues, more: EngineOptions = {}): Promise<LocalEngine> {
  if (values.model === undefined)
    throw new KvchatError("INVALID_ARGUMENT", "Name a model with --model: a GGUF file, or hf:owner/repo[:quant]");
  const dir = values["cache-dir"];
  return loadEngine(values.model, {
    projector: values.projector,
    contextSize: numberFlag(values, "context-size"),
    parallel: numberFlag(values, "parallel"),
    threads: numberFlag(values, "threads"),
    gpuLayers: numberFlag(values, "gpu-layers"),
    kvType: values["kv-type"]?.toLowerCase() as EngineOptions["kvType"],
    chatTemplate: values["chat-template"],
    adapters: values.lora,
    mmap: values.mmap,
    logger: values.verbose ? note : undefined,
    onProgress: progressPrinter(),
    ...more,
    cache: { ...more.cache, ...(dir !== undefined && { dir }), memoryBytes: numberFlag(values, "cache-memory") },
  });
}
