import { KvchatError } from "../core/errors";
import type { Model } from "../llama/model";
import { Encoder, type EncoderOptions, type EncodeTextsOptions, loadEncoderParts } from "./encoder";

/** llama.cpp's numbers for a model that gives a vector for each token, and for one that gives a score. */
const UNSUITED_POOLINGS: Record<string, string> = { 0: "gives a vector for each token", 4: "is a reranker" };

/** A model that turns texts into vectors. Made by `loadEmbedder`. */
export class Embedder extends Encoder {
  /** The length of each vector. */
  readonly dimensions: number = this.model.info.embeddingSize;

  /** A vector of length 1 for each text, so the dot product of two is their cosine. */
  async embed(texts: readonly string[], options: EncodeTextsOptions = {}): Promise<Float32Array[]> {
    const { opening: before, closing: after } = this.tokenizer.frame;
    return (await this.encode(texts, "texts", options, () => ({ before, after }))).map(normalise);
  }
}

/**
 * Loads an embedding model: a GGUF file, or `hf:owner/repo[:quant]`.
 *
 * @example
 * const embedder = await loadEmbedder("hf:sentence-transformers/all-MiniLM-L6-v2");
 * const [cat, dog] = await embedder.embed(["a cat", "a dog"]);
 */
export async function loadEmbedder(source: string, options: EncoderOptions = {}): Promise<Embedder> {
  return new Embedder(await loadEncoderParts(source, options, false, requireOneVector));
}

function requireOneVector({ info: { metadata }, shards }: Model): void {
  const fault = UNSUITED_POOLINGS[metadata[`${metadata["general.architecture"]}.pooling_type`] ?? ""];
  if (fault) throw new KvchatError("INVALID_MODEL", `${shards[0]} does not embed whole texts: it ${fault}`);
}

function normalise(vector: Float32Array): Float32Array {
  let squares = 0;
  for (const value of vector) squares += value * value;
  const length = Math.sqrt(squares) || 1;
  for (let index = 0; index < vector.length; index++) vector[index] = (vector[index] ?? 0) / length;
  return vector;
}
