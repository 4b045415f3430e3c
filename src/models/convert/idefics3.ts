// SmolVLM and Idefics3: a Llama model, and a SigLIP encoder that becomes its projector.
import { type Conversion, cannotConvert } from "./conversion";
import { count, flag, type Metadata, real, reals, type Tensor, text } from "./gguf-writer";
import { readJson } from "./json-file";
import { type LlamaConfig, llamaConversion } from "./llama";
import { Q8_BLOCK } from "./numbers";
import { PIECE_VALUES, type StoredTensor } from "./safetensors";

export interface Idefics3Config {
  scale_factor?: number;
  text_config: LlamaConfig;
  vision_config: Record<
    | "hidden_size"
    | "intermediate_size"
    | "num_hidden_layers"
    | "num_attention_heads"
    | "image_size"
    | "patch_size"
    | "layer_norm_eps",
    number
  > & { hidden_act?: string };
}

type Preprocessing = { image_mean: number[]; image_std: number[]; size: { longest_edge: number } };

const GGUF_NAMES: Record<string, string> = {
  "connector.modality_projection.proj": "mm.model.fc",
  "embeddings.patch_embedding": "v.patch_embd",
  "embeddings.position_embedding": "v.position_embd",
  post_layernorm: "v.post_ln",
  layer_norm1: "ln1",
  layer_norm2: "ln2",
  "self_attn.q_proj": "attn_q",
  "self_attn.k_proj": "attn_k",
  "self_attn.v_proj": "attn_v",
  "self_attn.out_proj": "attn_out",
  "mlp.fc1": "ffn_up",
  "mlp.fc2": "ffn_down",
};
const TENSOR_NAME = /^model\.(?:vision_model\.)?(?:encoder\.layers\.(\d+)\.)?(.+)\.(weight|bias)$/;

export function idefics3Conversion(config: Idefics3Config): Conversion {
  const {
    hidden_act: activation = "gelu_pytorch_tanh",
    num_hidden_layers: layers,
    num_attention_heads: heads,
  } = config.vision_config;
  if (activation !== "gelu_pytorch_tanh") throw cannotConvert(`the activation ${activation}`);
  if (!layers || !heads || !config.text_config.num_attention_heads)
    throw cannotConvert("a config that leaves out its sizes");
  const convertText = llamaConversion(config.text_config);
  return async (folder, stored) => {
    const isVision = ({ name }: StoredTensor): boolean => /^model\.(vision_model|connector)\./.test(name);
    const own = stored
      .filter((each) => !isVision(each))
      .map((each) => ({ ...each, name: each.name.replace("text_model.", "") }));
    const metadata = projectorMetadata(config, await readJson<Preprocessing>(folder, "preprocessor_config.json"));
    return {
      ...(await convertText(folder, own)),
      projector: { metadata, tensors: stored.filter(isVision).map(toGguf) },
    };
  };
}

function projectorMetadata(
  { vision_config: vision, text_config, scale_factor = 2 }: Idefics3Config,
  preprocessing: Preprocessing,
): Metadata {
  return {
    "general.architecture": text("clip"),
    "clip.projector_type": text("idefics3"),
    "clip.has_vision_encoder": flag(true),
    "clip.use_gelu": flag(true),
    "clip.vision.embedding_length": count(vision.hidden_size),
    "clip.vision.feed_forward_length": count(vision.intermediate_size),
    "clip.vision.block_count": count(vision.num_hidden_layers),
    "clip.vision.attention.head_count": count(vision.num_attention_heads),
    "clip.vision.attention.layer_norm_epsilon": real(vision.layer_norm_eps ?? 1e-6),
    "clip.vision.projection_dim": count(text_config.hidden_size),
    "clip.vision.projector.scale_factor": count(scale_factor),
    "clip.vision.image_size": count(vision.image_size),
    "clip.vision.patch_size": count(vision.patch_size),
    "clip.vision.preproc_image_size": count(preprocessing.size.longest_edge),
    "clip.vision.image_mean": reals(preprocessing.image_mean),
    "clip.vision.image_std": reals(preprocessing.image_std),
  };
}

function toGguf({ name, shape, read }: StoredTensor): Tensor {
  const [, layer, part = "", kind] = TENSOR_NAME.exec(name) ?? [];
  const target = GGUF_NAMES[part];
  if (target === undefined) throw cannotConvert(`the tensor ${name}`);
  return {
    name: `${layer === undefined ? "" : `v.blk.${layer}.`}${target}.${kind}`,
    shape: shape.toReversed(),
    quantize: !part.startsWith("embeddings") && (shape[1] ?? 1) % Q8_BLOCK === 0,
    values: () => read(PIECE_VALUES),
  };
}
