import { count, flag, integers, type Metadata, real } from "../../src/models/convert/gguf-writer";

export interface Shape {
  width: number;
  layers: number;
  heads: number;
  kvHeads: number;
  headSize: number;
  feedForward: number;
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
const stateSpace = (inner: number, rank: number): Metadata => ({
  "ssm.conv_kernel": count(CONVOLUTION),
  "ssm.inner_size": count(inner),
  "ssm.state_size": count(STATE),
  "ssm.time_step_rank": count(rank),
});

export type ArchitectureName = "llama" | "qwen2" | "gemma3" | "lfm2" | "qwen35" | "mamba" | "bert";

export const architectures: Record<ArchitectureName, Architecture> = {
  llama: { layer: transformer },
  qwen2: {
    layer: (shape) => ({
      ...transformer(shape),
      "attn_q.bias": [shape.heads * shape.headSize],
      "attn_k.bias": [shape.kvHeads * shape.headSize],
      "attn_v.bias": [shape.kvHeads * shape.headSize],
    }),
  },
  gemma3: {
    metadata: () => ({
      "attention.sliding_window": count(SLIDING_WINDOW),
      "attention.sliding_window_pattern": count(2),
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
  qwen35: {
    metadata: () => ({
      ...stateSpace(2 * STATE, 2),
      "ssm.group_count": count(2),
      full_attention_interval: count(2),
      "rope.dimension_sections": integers([11, 11, 10, 0]),
    }),
    layer: (shape, index) => ({
      ...norms(shape, "attn_norm", "post_attention_norm"),
      ...feedForward(shape),
      ...(index % 2
        ? { ...attention(shape), ...headNorms(shape), attn_q: [shape.width, 2 * shape.heads * shape.headSize] }
        : {
            attn_qkv: [shape.width, 6 * STATE],
            attn_gate: [shape.width, 2 * STATE],
            ssm_conv1d: [CONVOLUTION, 6 * STATE],
            "ssm_dt.bias": [2],
            ssm_a: [2],
            ssm_beta: [shape.width, 2],
            ssm_alpha: [shape.width, 2],
            ssm_norm: [STATE],
            ssm_out: [2 * STATE, shape.width],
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
