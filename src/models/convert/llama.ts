import { type Conversion, cannotConvert } from "./conversion";
import { count, type Metadata, real, type Tensor, text } from "./gguf-writer";
import { Q8_BLOCK } from "./numbers";
import { PIECE_VALUES, type StoredTensor } from "./safetensors";
import { vocabularyMetadata } from "./vocabulary";

interface Rope {
  rope_type?: string;
  type?: string;
  rope_theta?: number;
  factor: number;
  low_freq_factor: number;
  high_freq_factor: number;
  original_max_position_embeddings: number;
}

export interface LlamaConfig {
  model_type: string;
  hidden_act?: string;
  hidden_size: number;
  intermediate_size: number;
  num_hidden_layers: number;
  num_attention_heads: number;
  num_key_value_heads?: number;
  head_dim?: number;
  max_position_embeddings: number;
  rms_norm_eps: number;
  vocab_size: number;
  rope_theta?: number;
  rope_scaling?: Rope | null;
  rope_parameters?: Rope;
}

const GGUF_NAMES: Record<string, string> = {
  embed_tokens: "token_embd",
  norm: "output_norm",
  lm_head: "output",
  input_layernorm: "attn_norm",
  post_attention_layernorm: "ffn_norm",
  "self_attn.q_proj": "attn_q",
  "self_attn.k_proj": "attn_k",
  "self_attn.v_proj": "attn_v",
  "self_attn.o_proj": "attn_output",
  "mlp.gate_proj": "ffn_gate",
  "mlp.up_proj": "ffn_up",
  "mlp.down_proj": "ffn_down",
};
const TENSOR_NAME = /^(?:model\.)?(?:layers\.(\d+)\.)?(.+)\.(weight|bias)$/;

export function llamaConversion(config: LlamaConfig): Conversion {
  if ((config.hidden_act ?? "silu") !== "silu") throw cannotConvert(`the activation ${config.hidden_act}`);
  if (!["default", "llama3"].includes(ropeOf(config).type)) throw cannotConvert(`${ropeOf(config).type} RoPE scaling`);
  return async (folder, stored) => ({
    metadata: { ...llamaMetadata(config), ...(await vocabularyMetadata(folder, config.vocab_size)) },
    tensors: llamaTensors(config, stored),
  });
}

function llamaMetadata(config: LlamaConfig): Metadata {
  return {
    "general.architecture": text("llama"),
    "general.file_type": count(7), // Mostly Q8_0.
    "llama.vocab_size": count(config.vocab_size),
    "llama.context_length": count(config.max_position_embeddings),
    "llama.embedding_length": count(config.hidden_size),
    "llama.feed_forward_length": count(config.intermediate_size),
    "llama.block_count": count(config.num_hidden_layers),
    "llama.attention.head_count": count(config.num_attention_heads),
    "llama.attention.head_count_kv": count(config.num_key_value_heads ?? config.num_attention_heads),
    "llama.attention.key_length": count(headSize(config)),
    "llama.attention.value_length": count(headSize(config)),
    "llama.attention.layer_norm_rms_epsilon": real(config.rms_norm_eps),
    "llama.rope.dimension_count": count(headSize(config)),
    "llama.rope.freq_base": real(ropeOf(config).theta),
  };
}

function llamaTensors(config: LlamaConfig, stored: readonly StoredTensor[]): Tensor[] {
  const weights = stored.filter(({ name }) => !name.endsWith("inv_freq")).map((tensor) => toGguf(config, tensor));
  return ropeOf(config).type === "llama3" ? [...weights, frequencyDivisors(config)] : weights;
}

function toGguf(config: LlamaConfig, { name, shape, read }: StoredTensor): Tensor {
  const [, layer, part, kind] = TENSOR_NAME.exec(name) ?? [];
  const target = GGUF_NAMES[part ?? ""];
  if (target === undefined) throw cannotConvert(`the tensor ${name}`);
  const rowLength = shape[1] ?? 1;
  const rotates = target === "attn_q" || target === "attn_k";
  return {
    name: `${layer === undefined ? "" : `blk.${layer}.`}${target}.${kind}`,
    shape: shape.toReversed(),
    quantize: rowLength % Q8_BLOCK === 0,
    async *values() {
      if (!rotates) return yield* read(PIECE_VALUES);
      for await (const head of read(headSize(config) * rowLength)) yield interleaveHalves(head, rowLength);
    },
  };
}

/** transformers rotates row i of a head with row i + half; llama.cpp rotates neighbours. */
function interleaveHalves(head: Float32Array, rowLength: number): Float32Array {
  const out = new Float32Array(head.length);
  const half = head.length / rowLength / 2;
  for (let row = 0; row < 2 * half; row++) {
    const from = ((row % 2) * half + (row >> 1)) * rowLength;
    out.set(head.subarray(from, from + rowLength), row * rowLength);
  }
  return out;
}

/** Llama 3 slows its low frequencies by `factor`, leaves the high ones, and blends those between. */
function frequencyDivisors(config: LlamaConfig): Tensor {
  const { theta, scaling } = ropeOf(config);
  const { factor, low_freq_factor: low, high_freq_factor: high, original_max_position_embeddings: span } = scaling!;
  const pairs = headSize(config) / 2;
  const divisors = Float32Array.from({ length: pairs }, (_, pair) => {
    const turns = span / (2 * Math.PI * theta ** (pair / pairs));
    const kept = Math.min(1, Math.max(0, (turns - low) / (high - low)));
    return 1 / (kept + (1 - kept) / factor);
  });
  return { name: "rope_freqs.weight", shape: [pairs], quantize: false, values: () => [divisors] };
}

function headSize(config: LlamaConfig): number {
  return config.head_dim ?? config.hidden_size / config.num_attention_heads;
}

function ropeOf(config: LlamaConfig): { type: string; theta: number; scaling: Rope | undefined } {
  const scaling = config.rope_parameters ?? config.rope_scaling ?? undefined;
  const type = scaling?.rope_type ?? scaling?.type ?? "default";
  return { type, theta: scaling?.rope_theta ?? config.rope_theta ?? 10_000, scaling };
}
