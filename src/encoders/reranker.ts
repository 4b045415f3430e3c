import { isText } from "../core/checks";
import { KvchatError } from "../core/errors";
import type { Model } from "../llama/model";
import { joinTokens } from "../llama/tokenizer";
import { Encoder, type EncoderOptions, type EncodeTextsOptions, type Frame, loadEncoderParts } from "./encoder";

export interface RankedDocument {
  /** Its place in the list that was given. */
  index: number;
  document: string;
  /** From 0 to 1. */
  score: number;
}

/** llama.cpp gives these models' scores as probabilities, and the others' as logits. */
const GIVES_PROBABILITY = /^qwen3(vl)?$/;

/** A model that reads a query beside each document, and scores the pair. Made by `loadReranker`. */
export class Reranker extends Encoder {
  /** All the documents, best first. */
  async rank(query: string, documents: readonly string[], options: EncodeTextsOptions = {}): Promise<RankedDocument[]> {
    const given = Array.isArray(documents) ? [...documents] : documents;
    const outputs = await this.encode(given, "documents", options, () =>
      this.#frameFor(isText(query, "the query"), options.truncate),
    );
    const isProbability = GIVES_PROBABILITY.test(this.model.info.metadata["general.architecture"] ?? "");
    const scored = outputs.map(([output = 0], index) => ({
      index,
      document: given[index] ?? "",
      score: isProbability ? output : 1 / (1 + Math.exp(-output)),
    }));
    return scored.sort((a, b) => b.score - a.score);
  }

  async #frameFor(query: string, truncate: boolean | undefined): Promise<Frame> {
    const { tokenizer } = this;
    const { opening, between, closing } = tokenizer.frame;
    // Some models have a prompt of their own, with `{query}` and then `{document}` in it.
    const template = this.model.info.metadata["tokenizer.chat_template.rerank"]?.split(/\{(?:query|document)\}/);
    const [start = opening, middle = between, after = closing] =
      template?.map((part) => tokenizer.encode(part, { parseSpecial: true })) ?? [];
    const free = this.contextSize - start.length - middle.length - after.length;
    // The documents must keep some room, and with `truncate` at least half.
    const room = Math.max(0, truncate ? Math.floor(free / 2) : free - 1);
    const tokens = await tokenizer.encodeUpTo(query, room + 1);
    if (free < 2 || (tokens.length > room && !truncate)) throw this.tooLong("The query", room);
    return { before: joinTokens([start, tokens.subarray(0, room), middle]), after };
  }
}

/**
 * Loads a reranking model: a GGUF file, or `hf:owner/repo[:quant]`.
 *
 * @example
 * const reranker = await loadReranker("hf:cross-encoder/ms-marco-MiniLM-L6-v2");
 * const [best] = await reranker.rank("Is it waterproof?", passages);
 */
export async function loadReranker(source: string, options: EncoderOptions = {}): Promise<Reranker> {
  return new Reranker(await loadEncoderParts(source, options, true, requireScoringLayers));
}

async function requireScoringLayers(model: Model): Promise<void> {
  const names = await model.tensorNames();
  const [hasPooler, hasOutput] = ["cls.weight", "cls.output.weight"].map((name) => names.includes(name));
  const refusal = (cause: string): KvchatError => new KvchatError("INVALID_MODEL", `${model.shards[0]} ${cause}`);
  if (!hasPooler && !hasOutput) throw refusal("is not a reranker: it has no layer that gives a score");
  if (!hasPooler && model.info.metadata["general.architecture"] === "bert")
    throw refusal(
      "lost its pooling layer in conversion, so its scores would be wrong. Load the original as hf:owner/repo",
    );
}
