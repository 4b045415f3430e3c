// OpenAI's embeddings, and reranking as Cohere, Jina and llama-server have it.
import * as v from "valibot";
import { is } from "../core/checks";
import type { Embedder } from "../encoders/embedder";
import type { EncodeTextsOptions } from "../encoders/encoder";
import type { Reranker } from "../encoders/reranker";
import { type Ignore, like, maybe, readBody, refused, unsupported } from "./body";
import { flag } from "./fields";

/** As many as OpenAI takes. The answer is built on the event loop. */
const MAX_INPUTS = 2048;
const common = { model: v.optional(v.unknown()), truncate: flag };
const listed = v.transform<unknown, unknown>((given) => (Array.isArray(given) ? given : [given]));
const document = v.pipe(
  v.unknown(),
  v.transform((given) => (given as { text?: unknown } | null)?.text ?? given),
  v.string(),
);

type Answer = { usage: { prompt_tokens: number; total_tokens: number } } & Record<string, unknown>;
type Caller = Pick<EncodeTextsOptions, "owner" | "signal">;

export async function embeddings(given: unknown, ignore: Ignore, embedder: Embedder, caller: Caller): Promise<Answer> {
  const {
    input,
    truncate,
    encoding_format: format,
  } = readBody(
    {
      ...common,
      input: v.pipe(v.unknown(), listed, v.array(v.unknown()), v.minLength(1), v.maxLength(MAX_INPUTS)),
      encoding_format: maybe(v.picklist(["float", "base64"])),
      dimensions: refused((size) => size === embedder.dimensions),
    },
    given,
    ignore,
  );
  // Clients that send token ids have made them with OpenAI's vocabulary.
  if (!input.every((text) => typeof text === "string")) throw unsupported("input", ": it takes texts, not token ids");
  const usage = { prompt_tokens: 0, total_tokens: 0 };
  const vectors = await embedder
    .embed(input, { ...caller, truncate, onUsage: countingInto(usage) })
    .catch((error: Error) => {
      throw Object.assign(error, { message: error.message.replace("texts[", "input[") });
    });
  const data = vectors.map((vector, index) => {
    const embedding =
      format === "base64"
        ? Buffer.from(vector.buffer, vector.byteOffset, vector.byteLength).toString("base64")
        : [...vector];
    return { object: "embedding", index, embedding };
  });
  return { object: "list", model: embedder.model.name, data, usage };
}

export async function reranking(given: unknown, ignore: Ignore, reranker: Reranker, caller: Caller): Promise<Answer> {
  const { query, documents, truncate, top_n, return_documents } = readBody(
    {
      ...common,
      query: v.string(),
      documents: v.pipe(v.array(document), v.maxLength(MAX_INPUTS)),
      top_n: like(is.integer(1)),
      return_documents: flag,
    },
    given,
    ignore,
  );
  const usage = { prompt_tokens: 0, total_tokens: 0 };
  const ranked = await reranker.rank(query, documents, { ...caller, truncate, onUsage: countingInto(usage) });
  const results = ranked.slice(0, top_n).map(({ index, score, document: text }) => ({
    index,
    relevance_score: score,
    ...(return_documents && { document: { text } }),
  }));
  return { object: "list", model: reranker.model.name, results, usage };
}

function countingInto(usage: Answer["usage"]): (tokens: number) => void {
  return (tokens) => Object.assign(usage, { prompt_tokens: tokens, total_tokens: tokens });
}
