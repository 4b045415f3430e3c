import { existsSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { cannotConvert } from "./conversion";
import { count, flag, integers, type Metadata, text, texts } from "./gguf-writer";
import { readJson } from "./json-file";

interface Stage {
  type: string;
  pretokenizers?: Stage[];
  processors?: Stage[];
  pattern?: { Regex?: string };
  single?: { SpecialToken?: unknown }[];
}

interface TokenizerFile {
  model: { type: string; vocab: Record<string, number>; merges: (string | string[])[] };
  added_tokens: { id: number; content: string; special: boolean }[];
  normalizer: Stage | null;
  pre_tokenizer: Stage | null;
  post_processor: Stage | null;
}

type NamedToken = string | { content: string } | null | undefined;

interface TokenizerConfig {
  bos_token: NamedToken;
  eos_token: NamedToken;
  chat_template?: string | { name: string; template: string }[];
}

export const TOKEN_TYPES = { normal: 1, control: 3, userDefined: 4, unused: 5 };

/** The GGUF metadata for a byte-level BPE tokenizer and its chat template. */
export async function vocabularyMetadata(folder: string, size: number): Promise<Metadata> {
  const tokenizer = await readJson<TokenizerFile>(folder, "tokenizer.json");
  const config = await readJson<TokenizerConfig>(folder, "tokenizer_config.json");
  const pre = splittingRule(tokenizer);
  const tokens = Array.from({ length: size }, (_, id) => `[PAD${id}]`);
  const types = tokens.map(() => TOKEN_TYPES.unused);
  const define = (id: number, spelling: string, type: number): void => {
    tokens[id] = spelling;
    types[id] = type;
  };
  for (const [spelling, id] of Object.entries(tokenizer.model.vocab)) define(id, spelling, TOKEN_TYPES.normal);
  for (const { id, content, special } of tokenizer.added_tokens) {
    define(id, content, special ? TOKEN_TYPES.control : TOKEN_TYPES.userDefined);
  }
  const finishing = tokenizer.post_processor?.processors ?? [tokenizer.post_processor];
  const metadata: Metadata = {
    "tokenizer.ggml.model": text("gpt2"),
    "tokenizer.ggml.pre": text(pre),
    "tokenizer.ggml.tokens": texts(tokens),
    "tokenizer.ggml.token_type": integers(types),
    "tokenizer.ggml.merges": texts(tokenizer.model.merges.map((merge) => [merge].flat().join(" "))),
    "tokenizer.ggml.add_bos_token": flag(finishing.some((stage) => stage?.single?.[0]?.SpecialToken !== undefined)),
  };
  for (const role of ["bos", "eos"] as const) {
    const named = config[`${role}_token`];
    const id = tokens.indexOf(typeof named === "string" ? named : (named?.content ?? ""));
    if (id >= 0) metadata[`tokenizer.ggml.${role}_token_id`] = count(id);
  }
  const template = await chatTemplate(folder, config);
  return template === undefined ? metadata : { ...metadata, "tokenizer.chat_template": text(template) };
}

/** llama.cpp knows its splitting rules by name, and a near miss would tokenize wrongly in silence. */
function splittingRule({ model, normalizer, pre_tokenizer: pre }: TokenizerFile): string {
  const stages = pre?.pretokenizers ?? (pre ? [pre] : []);
  const kinds = stages.map(({ type }) => type).join("+");
  if (model.type === "BPE" && !normalizer) {
    if (kinds === "ByteLevel") return "gpt-2";
    if (kinds === "Digits+ByteLevel") return "smollm";
    const pattern = stages[0]?.pattern?.Regex ?? "";
    if (kinds === "Split+ByteLevel" && pattern.startsWith("(?i:'s|") && pattern.includes("|\\p{N}{1,3}|"))
      return "llama-bpe";
  }
  throw cannotConvert("this model's tokenizer");
}

async function chatTemplate(folder: string, { chat_template: given }: TokenizerConfig): Promise<string | undefined> {
  const file = join(folder, "chat_template.jinja");
  if (existsSync(file)) return readFile(file, "utf8");
  return Array.isArray(given) ? given.find(({ name }) => name === "default")?.template : given;
}
