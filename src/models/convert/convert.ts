import { throwIfAborted } from "../../core/errors";
import type { ResolveOptions } from "../../core/progress";
import { type BertConfig, bertConversion } from "./bert";
import { type Conversion, cannotConvert } from "./conversion";
import { encode, type Tensor, writeGguf } from "./gguf-writer";
import { type Idefics3Config, idefics3Conversion } from "./idefics3";
import { readJson } from "./json-file";
import { type LlamaConfig, llamaConversion } from "./llama";
import { listTensors } from "./safetensors";

/** Needs only the folder's config.json. Throws for a model that cannot be converted. */
export async function conversionFor(folder: string): Promise<Conversion> {
  const config = await readJson<LlamaConfig & BertConfig & Idefics3Config>(folder, "config.json");
  if (config.model_type === "llama") return llamaConversion(config);
  if (config.model_type === "bert") return bertConversion(config);
  if (config.model_type === "idefics3") return idefics3Conversion(config);
  throw cannotConvert(`a "${config.model_type}" model`);
}

/** Writes the transformers checkpoint in `folder` to `path` as a Q8_0 GGUF. */
export async function convertToGguf(folder: string, path: string, options: ResolveOptions): Promise<void> {
  const { onProgress, signal } = options;
  const { metadata, tensors, projector } = await (await conversionFor(folder))(folder, await listTensors(folder));
  const total = [...tensors, ...(projector?.tensors ?? [])].reduce(
    (sum, { shape }) => sum + shape.reduce((product, size) => product * size),
    0,
  );
  let done = 0;
  const watched = (tensor: Tensor): Tensor => ({
    ...tensor,
    async *values() {
      for await (const values of tensor.values()) {
        throwIfAborted(signal, "The conversion");
        done += values.length;
        onProgress({ stage: "convert", fraction: done / total });
        yield values;
      }
    },
  });
  if (projector) await writeGguf(projectorBeside(path), projector.metadata, projector.tensors.map(watched).map(encode));
  await writeGguf(path, metadata, tensors.map(watched).map(encode));
}

/** Where a converted vision model's projector is. */
export function projectorBeside(path: string): string {
  return path.replace(/(\.gguf)?$/, "-mmproj.gguf");
}
