import { KvchatError } from "../core/errors";
import { invalid } from "../core/expect";
import type { EngineOptions } from "../engines/local/engine-options";
import { loadEngine } from "../engines/local/load-engine";
import type { LocalEngine } from "../engines/local/local-engine";
import type { KvType } from "../llama/context-options";
import { note, progressPrinter } from "./terminal";

type TextFlag = { type: "string" };

export const engineFlags: Record<
  | "model"
  | "context-size"
  | "parallel"
  | "threads"
  | "gpu-layers"
  | "kv-type"
  | "chat-template"
  | "cache-dir"
  | "cache-memory",
  TextFlag
> & { lora: TextFlag & { multiple: true }; mmap: { type: "boolean" }; verbose: { type: "boolean" } } = {
  model: { type: "string" },
  "context-size": { type: "string" },
  parallel: { type: "string" },
  threads: { type: "string" },
  "gpu-layers": { type: "string" },
  "kv-type": { type: "string" },
  "chat-template": { type: "string" },
  "cache-dir": { type: "string" },
  "cache-memory": { type: "string" },
  lora: { type: "string", multiple: true },
  mmap: { type: "boolean" },
  verbose: { type: "boolean" },
};

export const engineUsage = `  --model SOURCE        A GGUF file, or hf:owner/repo[:quant]
  --context-size N      A conversation's window in tokens (4096)
  --parallel N          Conversations live at once (4)
  --threads N           Compute threads (the physical cores)
  --gpu-layers N        Layers on the GPU (as many as fit)
  --kv-type TYPE        f16 or q8_0 (f16)
  --chat-template TEXT  A built-in template's name, or Jinja text
  --cache-dir DIR       Keeps KV state there, to resume warm after a restart
  --cache-memory BYTES  The budget of the RAM tier (1/8 of the memory, at most 2 GiB)
  --lora FILE           A LoRA adapter; may be repeated
  --mmap                Map the weights instead of copying them (default: only if they do not fit)
  --verbose             Show llama.cpp's log`;

type EngineValues = Partial<Record<Exclude<keyof typeof engineFlags, "lora" | "mmap" | "verbose">, string>> & {
  lora?: string[];
  mmap?: boolean;
  verbose?: boolean;
};

export function numberFlag<Name extends string>(values: Partial<Record<Name, string>>, name: Name): number | undefined {
  const text = values[name];
  if (text === undefined) return undefined;
  if (text.trim() === "" || Number.isNaN(Number(text))) throw invalid("a number", `--${name}`, text);
  return Number(text);
}

export function loadEngineFromFlags(values: EngineValues, more: EngineOptions = {}): Promise<LocalEngine> {
  if (values.model === undefined) {
    throw new KvchatError("INVALID_ARGUMENT", "Name a model with --model: a GGUF file, or hf:owner/repo[:quant]");
  }
  const dir = values["cache-dir"];
  return loadEngine(values.model, {
    contextSize: numberFlag(values, "context-size"),
    parallel: numberFlag(values, "parallel"),
    threads: numberFlag(values, "threads"),
    gpuLayers: numberFlag(values, "gpu-layers"),
    kvType: values["kv-type"]?.toLowerCase() as KvType | undefined,
    chatTemplate: values["chat-template"],
    adapters: values.lora,
    mmap: values.mmap,
    logger: values.verbose ? note : undefined,
    onProgress: progressPrinter(),
    ...more,
    cache: { ...more.cache, ...(dir !== undefined && { dir }), memoryBytes: numberFlag(values, "cache-memory") },
  });
}
