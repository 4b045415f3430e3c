import { KvchatError } from "../../core/errors";
import type { Metadata, Tensor } from "./gguf-writer";
import type { StoredTensor } from "./safetensors";

type Contents = { metadata: Metadata; tensors: Tensor[] };

/** From a checkpoint's folder and tensors to what its GGUF holds. */
export type Conversion = (
  folder: string,
  stored: readonly StoredTensor[],
) => Promise<Contents & { projector?: Contents }>;

export function cannotConvert(what: string): KvchatError {
  const known = "Llama models with byte-level BPE, SmolVLM and BERT models with WordPiece";
  return new KvchatError(
    "UNSUPPORTED",
    `The repository has no GGUF, and kvchat converts only ${known}, not ${what}. Name a repository that has GGUF files.`,
  );
}
