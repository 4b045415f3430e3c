import { count, flag, integers, type Metadata, real } from "../../src/models/convert/gguf-writer";

export interface Shape {
  width: number;
  layers: number;
  heads: number;
  kvHeads: number;
  headSize: number;
  feedForward: number;
  /** For the architectures that have them. */
  slidingWindow?: number;
  experts?: { count: number; used: number };
  recurrent?: { heads: number; size: number; attentionEvery: number };
}

/** Tensor shapes by name; a name without ".bias" or "ssm_a"/"ssm_d" gets ".weight". */
type Tensors = Record<string, number[]>;

export interface Architecture {
  metadata?(shape: Shape): Metadata;
  /** Besides the token embeddings. */
  outer?(shape: Shape): Tensors;
  layer(shape: Shape, index: number): Tensors;
}

export const SLIDING_WINDOW = 24;
const STATE = 16;
const CONVOLUTION = 4;
const STREAMS = 2;
const EXPERTS = { count: 4, used: 2 };
const RECURRENT = { heads: 2, size: STATE, attentionEvery: 2 };

const attention = ({ width, heads, kvHeads, headSize }: Shape): Tensors => ({
  attn_q: [width, heads * headSize],
  attn_k: [width, kvHeads * headSize],
  attn_v: [width, kvHeads * headSize],
  attn_output: [heads * headSize, width],
});
const headNorms = ({ headSize }: Shape): Tensors => ({ attn_q_norm: [headSize], attn_k_norm: [headSize] });
const norms = ({ width }: Shape, ...names: string[]): Tensors =>
  Object.fromEntries(names.map((name) => [name, [width]]));
const feedForward = ({ width, feedForward: inner }: Shape): Tensors => ({
  ffn_gate: [width, inner],
  ffn_up: [width, inner],
  ffn_down: [inner, width],
});
const transformer = (shape: Shape): Tensors => ({
  ...norms(shape, "attn_norm", "ffn_norm"),
  ...attention(shape),
  ...feedForward(shape),
});
const stateSpace = (inner: number, rank: number, state = STATE): Metadata => ({
  "ssm.conv_kernel": count(CONVOLUTION),
  "ssm.inner_size": count(inner),
  "ssm.state_size": count(state),
  "ssm.time_step_rank": count(rank),
});
const streamMixer = ({ width }: Shape, name: string): Tensors => ({
  [`${name}_norm`]: [width, STREAMS],
  [`${name}_down`]: [STREAMS * width, STATE],
  [`${name}_up`]: [STATE, STREAMS * width],
});
const pick = (tensors: Tensors, names: RegExp): Tensors =>
  Object.fromEntries(Object.entries(tensors).filter(([name]) => names.test(name)));

const qwen3moe: Architecture = {
  metadata: ({ feedForward: inner, experts = EXPERTS }) => ({
    expert_count: count(experts.count),
    expert_used_count: count(experts.used),
    expert_feed_forward_length: count(inner),
  }),
  layer: ({ experts = EXPERTS, ...shape }) => ({
    ...norms(shape, "attn_norm", "ffn_norm"),
    ...attention(shape),
    ...headNorms(shape),
    ffn_gate_inp: [shape.width, experts.count],
    ...Object.fromEntries(
      Object.entries(feedForward(shape)).map(([name, sizes]) => [`${name}_exps`, [...sizes, experts.count]]),
    ),
  }),
};

const qwen35: Architecture = {
  metadata: ({ recurrent: { heads, size, attentionEvery } = RECURRENT }) => ({
    ...stateSpace(heads * size, heads, size),
    "ssm.group_count": count(heads),
    full_attention_interval: count(attentionEvery),
    "rope.dimension_count": count(64),
    "rope.dimension_sections": integers([11, 11, 10, 0]),
  }),
  layer: ({ recurrent: { heads, size, attentionEvery } = RECURRENT, ...shape }, index) => ({
    ...norms(shape, "attn_norm", "post_attention_norm"),
    ...feedForward(shape),
    ...((index + 1) % attentionEvery === 0
      ? { ...attention(shape), ...headNorms(shape), attn_q: [shape.width, 2 * shape.heads * shape.headSize] }
      : {
          attn_qkv: [shape.width, 3 * heads * size],
          attn_gate: [shape.width, heads * size],
          ssm_conv1d: [CONVOLUTION, 3 * heads * size],
          "ssm_dt.bias": [heads],
          ssm_a: [heads],
          ssm_beta: [shape.width, heads],
          ssm_alpha: [shape.width, heads],
          ssm_norm: [size],
          ssm_out: [heads * size, shape.width],
        }),
  }),
};

const qwen2: Architecture = {
  layer: (shape) => ({
    ...transformer(shape),
    "attn_q.bias": [shape.heads * shape.headSize],
    "attn_k.bias": [shape.kvHeads * shape.headSize],
    "attn_v.bias": [shape.kvHeads * shape.headSize],
  }),
};

export type ArchitectureName =
  "llama" | "qwen2" | "qwen2vl" | "qwen3" | "qwen3moe" | "gemma3" | "lfm2" | "qwen35" | "qwen4exp" | "mamba" | "bert";

export const architectures: Record<ArchitectureName, Architecture> = {
  llama: { layer: transformer },
  qwen2,
  qwen2vl: { ...qwen2, metadata: () => ({ "rope.dimension_sections": integers([8, 12, 12, 0]) }) },
  qwen3: { layer: (shape) => ({ ...transformer(shape), ...headNorms(shape) }) },
  qwen3moe,
  gemma3: {
    metadata: ({ slidingWindow = SLIDING_WINDOW, layers }) => ({
      "attention.sliding_window": count(slidingWindow),
      "attention.sliding_window_pattern": count(Math.min(layers, 6)),
    }),
    layer: (shape) => ({
      ...transformer(shape),
      ...headNorms(shape),
      ...norms(shape, "post_attention_norm", "post_ffw_norm"),
    }),
  },
  lfm2: {
    metadata: ({ layers, kvHeads }) => ({
      "shortconv.l_cache": count(3),
      "attention.head_count_kv": integers(Array.from({ length: layers }, (_, index) => (index % 2) * kvHeads)),
    }),
    outer: (shape) => norms(shape, "token_embd_norm"),
    layer: (shape, index) =>
      index % 2
        ? { ...transformer(shape), ...headNorms(shape) }
        : {
            ...norms(shape, "attn_norm", "ffn_norm"),
            ...feedForward(shape),
            "shortconv.conv": [3, shape.width],
            "shortconv.in_proj": [shape.width, 3 * shape.width],
            "shortconv.out_proj": [shape.width, shape.width],
          },
  },
  qwen35,
  // Qwen3.5's layers with experts, two residual streams and sparse attention, whose memory copies only whole sequences.
  qwen4exp: {
    metadata: (shape) => ({
      ...qwen35.metadata?.(shape),
      ...qwen3moe.metadata?.(shape),
      "hyper_connection.count": count(STREAMS),
      "hyper_connection.low_rank": count(STATE),
      "attention.indexer.head_count": count(2),
      "attention.indexer.key_length": count(64),
      "attention.indexer.top_k": count(2048),
      "attention.compress_ratios": integers(Array.from({ length: shape.layers }, (_, index) => (index % 2) * 4)),
    }),
    outer: (shape) => streamMixer(shape, "output_hc"),
    layer: (shape, index) => ({
      ...pick(qwen35.layer(shape, index), /^(ssm|attn_(?!norm))/),
      ...pick(qwen3moe.layer(shape, index), /^ffn_(?!norm)/),
      ...Object.fromEntries(Object.entries(feedForward(shape)).map(([name, sizes]) => [`${name}_shexp`, sizes])),
      ffn_gate_inp_shexp: [shape.width],
      ...streamMixer(shape, "hc_attn"),
      ...streamMixer(shape, "hc_ffn"),
      hc_attn_inject: [STREAMS * shape.width, STREAMS],
      hc_ffn_inject: [STREAMS * shape.width, STREAMS],
      ...(index % 2 && {
        "indexer.q_proj": [shape.width, 2 * 64],
        "indexer.k_proj": [shape.width, 64],
        "indexer.q_norm": [64],
        "indexer.k_norm": [64],
      }),
    }),
  },
  mamba: {
    metadata: ({ width }) => stateSpace(2 * width, 8),
    layer: ({ width }) => ({
      attn_norm: [width],
      ssm_in: [width, 4 * width],
      ssm_conv1d: [CONVOLUTION, 2 * width],
      "ssm_conv1d.bias": [2 * width],
      ssm_x: [2 * width, 8 + 2 * STATE],
      ssm_dt: [8, 2 * width],
      "ssm_dt.bias": [2 * width],
      ssm_a: [STATE, 2 * width],
      ssm_d: [2 * width],
      ssm_out: [2 * width, width],
    }),
  },
  bert: {
    metadata: ({ heads }) => ({
      context_length: count(512),
      "attention.causal": flag(false),
      "attention.head_count_kv": count(heads),
      "attention.layer_norm_epsilon": real(1e-6),
      pooling_type: count(1),
    }),
    outer: (shape) => ({
      position_embd: [shape.width, 512],
      ...norms(shape, "token_embd_norm", "token_embd_norm.bias"),
    }),
    layer: (shape) => ({
      ...attention({ ...shape, kvHeads: shape.heads }),
      ...norms(shape, "attn_output_norm", "attn_output_norm.bias", "layer_output_norm", "layer_output_norm.bias"),
      ffn_up: [shape.width, shape.feedForward],
      ffn_down: [shape.feedForward, shape.width],
    }),
  },
};

export const defaultOuter = (shape: Shape): Tensors => norms(shape, "output_norm");
