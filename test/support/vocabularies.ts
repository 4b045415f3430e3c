import { join } from "node:path";
import { gguf } from "@huggingface/gguf";
import { count, flag, integers, type Metadata, text, texts } from "../../src/models/convert/gguf-writer";

export const llamaCppModels: string = join(__dirname, "../../vendor/llama.cpp/models");

export const CHATML: string =
  "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}" +
  "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

const loaded = new Map<string, Promise<Metadata>>();

/** One of the real vocabularies that llama.cpp ships. */
export function realVocabulary(name: string): Promise<Metadata> {
  const read = async (): Promise<Metadata> => {
    const file = join(llamaCppModels, `ggml-vocab-${name}.gguf`);
    const { typedMetadata } = await gguf(file, { allowLocalFile: true, typedMetadata: true });
    return Object.fromEntries(
      Object.entries(typedMetadata).filter(([key]) => key.startsWith("tokenizer.ggml.")),
    ) as Metadata;
  };
  if (!loaded.has(name)) loaded.set(name, read());
  return loaded.get(name)!;
}

/** The first tokens of GPT-2's vocabulary, which is in merge order, then `control` and `added` ones. */
export async function smallVocabulary(
  control: string[] = ["<|im_end|>", "<|im_start|>"],
  added: string[] = ["<think>", "</think>", "<tool_call>", "</tool_call>"],
): Promise<Metadata> {
  const size = 2048;
  const real = await realVocabulary("gpt-2");
  const first = (key: string, length: number): string[] =>
    (real[`tokenizer.ggml.${key}`]!.value as string[]).slice(0, length);
  return {
    "tokenizer.ggml.model": text("gpt2"),
    "tokenizer.ggml.pre": text("gpt-2"),
    "tokenizer.ggml.tokens": texts([...first("tokens", size), ...control, ...added]),
    "tokenizer.ggml.token_type": integers([...Array(size).fill(1), ...control.map(() => 3), ...added.map(() => 4)]),
    "tokenizer.ggml.merges": texts(first("merges", size - 256)),
    "tokenizer.ggml.eos_token_id": count(size),
    "tokenizer.ggml.bos_token_id": count(size + 1),
    "tokenizer.ggml.add_bos_token": flag(false),
  };
}
