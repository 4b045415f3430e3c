import type * as sdk from "@ai-sdk/provider";
import { is } from "../core/checks";
import type { Embedder } from "../encoders/embedder";
import type { EncodeTextsOptions } from "../encoders/encoder";
import type { Reranker } from "../encoders/reranker";

export type EncoderSettings = Pick<EncodeTextsOptions, "truncate" | "owner">;

/**
 * An embedder as a model for the AI SDK's `embed` and `embedMany`.
 *
 * @example
 * const { embeddings } = await embedMany({ model: kvchatEmbedding(embedder), values: ["a cat", "a dog"] });
 */
export function kvchatEmbedding(embedder: Embedder, settings: EncoderSettings = {}): sdk.EmbeddingModelV3 {
  is.having<Embedder>("embed")(embedder, "embedder");
  return {
    specificationVersion: "v3",
    provider: "kvchat",
    modelId: embedder.model.name,
    maxEmbeddingsPerCall: 2048,
    supportsParallelCalls: false,
    async doEmbed({ values, abortSignal: signal, providerOptions }) {
      const usage = { tokens: 0 };
      const onUsage = (tokens: number): unknown => Object.assign(usage, { tokens });
      const vectors = await embedder.embed(values, { ...settings, ...providerOptions?.kvchat, signal, onUsage });
      return { embeddings: vectors.map((vector) => Array.from(vector)), usage, warnings: [] };
    },
  };
}

/** A reranker as a model for the AI SDK's `rerank`. Documents that are objects are ranked by their JSON. */
export function kvchatReranking(reranker: Reranker, settings: EncoderSettings = {}): sdk.RerankingModelV3 {
  is.having<Reranker>("rank")(reranker, "reranker");
  return {
    specificationVersion: "v3",
    provider: "kvchat",
    modelId: reranker.model.name,
    async doRerank({ query, documents, topN, abortSignal: signal, providerOptions }) {
      const texts = documents.type === "text" ? documents.values : documents.values.map((each) => JSON.stringify(each));
      const ranked = await reranker.rank(query, texts, { ...settings, ...providerOptions?.kvchat, signal });
      return { ranking: ranked.slice(0, topN).map(({ index, score }) => ({ index, relevanceScore: score })) };
    },
  };
}
