import { throwIfAborted } from "../../core/errors";
import type { ResolveOptions } from "../../core/progress";
import { encode, type Tensor, writeGguf } from "./gguf-writer";
import { llamaMetadata, llamaTensors, readLlamaConfig } from "./llama";
import { listTensors } from "./safetensors";
import { vocabularyMetadata } from "./vocabulary";

/** Writes the transformers checkpoint in `folder` to `path` as a Q8_0 GGUF. */
export async function convertToGguf(folder: string, path: string, options: ResolveOptions): Promise<void> {
  const { onProgress, signal } = options;
  const config = await readLlamaConfig(folder);
  const metadata = { ...llamaMetadata(config), ...(await vocabularyMetadata(folder, config.vocab_size)) };
  const tensors = llamaTensors(config, await listTensors(folder));
  const total = tensors.reduce((sum, { shape }) => sum + shape.reduce((product, size) => product * size), 0);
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
  await writeGguf(path, metadata, tensors.map(watched).map(encode));
}
