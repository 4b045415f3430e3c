import type MiniSearch from "minisearch";
import { invalid } from "../../core/checks";
import { digest } from "../../core/digest";
import { ENTRY_BYTES } from "../../core/lru";
import { Memo } from "../../core/memo";
import { untilAborted } from "../../core/signals";
import type { WindowView } from "./policy";

/** Finds, among the texts added so far, those nearest a query. Both return positions in order of adding. */
export interface SearchIndex {
  add(texts: readonly string[], asker: Asker): Promise<void>;
  search(query: string, asker: Asker): Promise<number[]>;
}

export type Asker = Pick<WindowView, "signal" | "claim">;
type RememberingEmbed = (texts: readonly string[], asker: Asker) => Promise<Float32Array[]>;

export type Embed = (texts: string[]) => Promise<ArrayLike<number>[]> | ArrayLike<number>[];

/** Scripts without spaces are indexed by the character. */
const WORD =
  /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}]|[^\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}\p{P}\p{S}\s]{1,64}/gu;
/** A query reads this many index entries at most, rarest words first, however long the history. */
const MAX_POSTINGS = 500;
const REMEMBERED_VECTOR_BYTES = 64 * 2 ** 20;
const MAX_INDEXED_LENGTH = 16_384;
/** A match this much weaker than the best is more likely to mislead than to help. */
const MIN_RELATIVE_SCORE = 0.5;

export class LexicalIndex implements SearchIndex {
  readonly #index: MiniSearch;
  readonly #frequencies = new Map<string, number>();

  constructor() {
    const Index: typeof MiniSearch = require("minisearch");
    this.#index = new Index({ fields: ["text"], tokenize: wordsOf });
  }

  async add(texts: readonly string[]): Promise<void> {
    for (const text of texts) {
      this.#index.add({ id: this.#index.documentCount, text });
      for (const word of new Set(wordsOf(text))) this.#frequencies.set(word, this.#frequency(word) + 1);
    }
  }

  async search(query: string): Promise<number[]> {
    const words = [...new Set(wordsOf(query))].sort((a, b) => this.#frequency(a) - this.#frequency(b));
    const everyday = Math.max(4, this.#index.documentCount / 5);
    let postings = 0;
    const telling = words.filter((word) => {
      postings += this.#frequency(word);
      return postings <= MAX_POSTINGS && this.#frequency(word) <= everyday;
    });
    const results = this.#index.search(telling.join(" "));
    return results.filter(({ score }) => score >= (results[0]?.score ?? 0) * MIN_RELATIVE_SCORE).map(({ id }) => id);
  }

  #frequency(word: string): number {
    return this.#frequencies.get(word) ?? 0;
  }
}

/** A conversation that is opened for each request would otherwise have its whole history embedded each time. */
export function remembering(embed: Embed): RememberingEmbed {
  const known = new Memo<Float32Array>(REMEMBERED_VECTOR_BYTES);
  return async (texts, { signal, claim }) => {
    const entries = texts.map((text) => {
      const key = digest(text);
      return { text, key, vector: known.get(key, claim) };
    });
    const missing = entries.filter(({ vector }) => vector === undefined);
    const made = missing.length > 0 ? await untilAborted(signal, () => embed(missing.map(({ text }) => text))) : [];
    if (made?.length !== missing.length || made.some((vector) => !vector?.length))
      throw invalid(`${missing.length} vectors of one size`, "the result of embed", made);
    for (const [index, entry] of missing.entries()) {
      entry.vector = Float32Array.from(made[index] ?? []);
      known.add(entry.key, entry.vector, entry.vector.byteLength + ENTRY_BYTES, claim);
    }
    return entries.map(({ vector }) => vector ?? new Float32Array());
  };
}

export class VectorIndex implements SearchIndex {
  readonly #vectors: Float32Array[] = [];

  constructor(private readonly embed: RememberingEmbed) {}

  async add(texts: readonly string[], asker: Asker): Promise<void> {
    this.#vectors.push(...(await this.#unitVectors(texts, asker)));
  }

  async search(query: string, asker: Asker): Promise<number[]> {
    const [wanted = new Float32Array()] = await this.#unitVectors([query], asker);
    const scores = this.#vectors
      .map((vector, index) => ({ index, score: dot(vector, wanted) }))
      .filter(({ score }) => score > 0);
    return scores.sort((a, b) => b.score - a.score).map(({ index }) => index);
  }

  async #unitVectors(texts: readonly string[], asker: Asker): Promise<Float32Array[]> {
    const vectors = await this.embed(texts, asker);
    const size = this.#vectors[0]?.length ?? vectors[0]?.length;
    if (vectors.some((vector) => vector.length !== size))
      throw invalid(`${texts.length} vectors of one size`, "the result of embed", vectors);
    return vectors.map((vector) => {
      const length = Math.sqrt(dot(vector, vector)) || 1;
      return vector.map((value) => value / length);
    });
  }
}

function wordsOf(text: string): string[] {
  return text.slice(0, MAX_INDEXED_LENGTH).toLowerCase().match(WORD) ?? [];
}

function dot(a: Float32Array, b: Float32Array): number {
  let sum = 0;
  for (let i = 0; i < a.length; i++) sum += a[i]! * b[i]!;
  return sum;
}
