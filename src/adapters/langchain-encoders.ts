// Built twice, like langchain.ts.

import { Document, type DocumentInterface } from "@langchain/core/documents";
import { Embeddings } from "@langchain/core/embeddings";
import { BaseDocumentCompressor } from "@langchain/core/retrievers/document_compressors";
import { is, optional } from "../core/checks.js";
import type { Embedder } from "../encoders/embedder.js";
import type { EncodeTextsOptions } from "../encoders/encoder.js";
import type { Reranker } from "../encoders/reranker.js";

export type Settings = Pick<EncodeTextsOptions, "truncate" | "owner">;

/** An embedder for LangChain's vector stores. */
export class KvchatEmbeddings extends Embeddings {
  readonly #embedder: Embedder;
  readonly #settings: Settings;

  constructor({ embedder, ...settings }: Settings & { embedder: Embedder }) {
    super({});
    this.#embedder = is.having<Embedder>("embed")(embedder, "embedder");
    this.#settings = settings;
  }

  async embedDocuments(texts: string[]): Promise<number[][]> {
    return (await this.#embedder.embed(texts, this.#settings)).map((vector) => Array.from(vector));
  }

  async embedQuery(text: string): Promise<number[]> {
    return (await this.embedDocuments([text])).flat();
  }
}

/** A reranker as a LangChain document compressor. It keeps the best `topN`, or all, each with its `relevanceScore`. */
export class KvchatRerank extends BaseDocumentCompressor {
  readonly #reranker: Reranker;
  readonly #topN: number | undefined;
  readonly #settings: Settings;

  constructor({ reranker, topN, ...settings }: Settings & { reranker: Reranker; topN?: number }) {
    super();
    this.#reranker = is.having<Reranker>("rank")(reranker, "reranker");
    this.#topN = optional(is.integer(1))(topN, "topN");
    this.#settings = settings;
  }

  async compressDocuments(documents: DocumentInterface[], query: string): Promise<DocumentInterface[]> {
    const ranked = await this.#reranker.rank(
      query,
      documents.map(({ pageContent }) => pageContent),
      this.#settings,
    );
    return ranked.slice(0, this.#topN).map(({ index, document: pageContent, score }) => {
      const { id, metadata } = documents[index] ?? {};
      return new Document({ id, pageContent, metadata: { ...metadata, relevanceScore: score } });
    });
  }
}
