// Sentence embedders and cross-encoders on BERT, as sentence-transformers saves them.
import { type Conversion, cannotConvert } from "./conversion";
import { count, flag, integers, type Metadata, real, type Tensor, text, texts } from "./gguf-writer";
import { readJson, readJsonIfAny } from "./json-file";
import { Q8_BLOCK } from "./numbers";
import { PIECE_VALUES, type StoredTensor } from "./safetensors";
import { TOKEN_TYPES } from "./vocabulary";

export interface BertConfig {
  hidden_act?: string;
  position_embedding_type?: string;
  hidden_size: number;
  intermediate_size: number;
  num_hidden_layers: number;
  num_attention_heads: number;
  max_position_embeddings: number;
  layer_norm_eps: number;
  type_vocab_size: number;
  vocab_size: number;
}

interface WordPieceFile {
  model: { type?: string; vocab: Record<string, number> };
  added_tokens: { id: number }[];
  normalizer: { type: string; lowercase: boolean; strip_accents: boolean | null } | null;
}

const GGUF_NAMES: Record<string, string> = {
  "embeddings.word_embeddings": "token_embd",
  "embeddings.position_embeddings": "position_embd",
  "embeddings.token_type_embeddings": "token_types",
  "embeddings.LayerNorm": "token_embd_norm",
  "attention.self.query": "attn_q",
  "attention.self.key": "attn_k",
  "attention.self.value": "attn_v",
  "attention.output.dense": "attn_output",
  "attention.output.LayerNorm": "attn_output_norm",
  "intermediate.dense": "ffn_up",
  "output.dense": "ffn_down",
  "output.LayerNorm": "layer_output_norm",
  "pooler.dense": "cls",
  classifier: "cls.output",
};
const TENSOR_NAME = /^(?:bert\.)?(?:encoder\.layer\.(\d+)\.)?(.+)\.(weight|bias)$/;
/** llama.cpp's numbers for them. */
const POOLINGS: Record<string, number> = { mean: 1, mean_tokens: 1, cls: 2, cls_token: 2, rank: 4 };
const SPECIAL_TOKENS = { bos: "[CLS]", seperator: "[SEP]", unknown: "[UNK]", padding: "[PAD]", mask: "[MASK]" };

export function bertConversion(config: BertConfig): Conversion {
  if ((config.hidden_act ?? "gelu") !== "gelu") throw cannotConvert(`the activation ${config.hidden_act}`);
  if ((config.position_embedding_type ?? "absolute") !== "absolute") throw cannotConvert("relative positions");
  return async (folder, stored) => {
    const classifier = stored.find(({ name }) => name === "classifier.weight");
    if (classifier && classifier.shape[0] !== 1) throw cannotConvert("a classifier with several labels");
    const isUnused = ({ name }: StoredTensor): boolean =>
      name.endsWith("position_ids") || (!classifier && name.includes("pooler."));
    const metadata = {
      "general.architecture": text("bert"),
      "general.file_type": count(7), // Mostly Q8_0.
      "bert.context_length": count(config.max_position_embeddings),
      "bert.embedding_length": count(config.hidden_size),
      "bert.feed_forward_length": count(config.intermediate_size),
      "bert.block_count": count(config.num_hidden_layers),
      "bert.attention.head_count": count(config.num_attention_heads),
      "bert.attention.layer_norm_epsilon": real(config.layer_norm_eps),
      "bert.attention.causal": flag(false),
      "bert.pooling_type": count(POOLINGS[classifier ? "rank" : await poolingOf(folder)] ?? 0),
      ...(await wordPieceMetadata(folder, config)),
    };
    return { metadata, tensors: stored.filter((tensor) => !isUnused(tensor)).map(toGguf) };
  };
}

function toGguf({ name, shape, read }: StoredTensor): Tensor {
  const [, layer, part, kind] = TENSOR_NAME.exec(name) ?? [];
  const target = GGUF_NAMES[part ?? ""];
  if (target === undefined) throw cannotConvert(`the tensor ${name}`);
  return {
    name: `${layer === undefined ? "" : `blk.${layer}.`}${target}.${kind}`,
    shape: shape.toReversed(),
    quantize: (layer !== undefined || target === "token_embd") && (shape[1] ?? 1) % Q8_BLOCK === 0,
    values: () => read(PIECE_VALUES),
  };
}

async function poolingOf(folder: string): Promise<string> {
  const modules = await readJsonIfAny<{ type: string }[]>(folder, "modules.json");
  const extra = modules?.find(({ type }) => !/\.(Transformer|Pooling|Normalize)$/.test(type));
  if (extra) throw cannotConvert(`the module ${extra.type}`);
  const settings = await readJsonIfAny<Record<string, unknown>>(folder, "1_Pooling/config.json");
  const chosen = Object.keys(settings ?? {}).filter((name) => name.startsWith("pooling_mode_") && settings?.[name]);
  const mode = String(settings?.pooling_mode ?? (chosen.join("+").replaceAll("pooling_mode_", "") || "mean"));
  if (!Object.hasOwn(POOLINGS, mode)) throw cannotConvert(`${mode} pooling`);
  return mode;
}

async function wordPieceMetadata(folder: string, config: BertConfig): Promise<Metadata> {
  const { model, added_tokens: added, normalizer } = await readJson<WordPieceFile>(folder, "tokenizer.json");
  const isWordPiece = (model.type ?? "WordPiece") === "WordPiece" && normalizer?.type === "BertNormalizer";
  if (!isWordPiece || !("[CLS]" in model.vocab)) throw cannotConvert("this model's tokenizer");
  const tokens = Array.from({ length: config.vocab_size }, (_, id) => `[PAD${id}]`);
  const types = tokens.map(() => TOKEN_TYPES.unused);
  const controls = new Set(added.map(({ id }) => id));
  for (const [spelling, id] of Object.entries(model.vocab)) {
    // llama.cpp marks the pieces that start a word, where WordPiece marks those that do not.
    tokens[id] = controls.has(id) ? spelling : spelling.startsWith("##") ? spelling.slice(2) : `▁${spelling}`;
    types[id] = controls.has(id) ? TOKEN_TYPES.control : TOKEN_TYPES.normal;
  }
  const ids = Object.entries(SPECIAL_TOKENS).map(([role, spelling]) => [
    `tokenizer.ggml.${role}_token_id`,
    count(model.vocab[spelling] ?? 0),
  ]);
  return {
    "tokenizer.ggml.model": text("bert"),
    "tokenizer.ggml.tokens": texts(tokens),
    "tokenizer.ggml.token_type": integers(types),
    "tokenizer.ggml.token_type_count": count(config.type_vocab_size),
    "tokenizer.ggml.normalizer.lowercase": flag(normalizer.lowercase),
    "tokenizer.ggml.normalizer.strip_accents": flag(normalizer.strip_accents ?? normalizer.lowercase),
    ...Object.fromEntries(ids),
  };
}
