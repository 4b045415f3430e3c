import type { Tile } from "../llama/projector";
import { joinTokens } from "../llama/tokenizer";

/**
 * A stretch of a prompt. For text, the key is its tokens, and each takes one cell and one position. Media, such as
 * an image, has negative numbers for a key, and its own counts: it may fill 64 cells and advance 8 positions.
 */
export type Span = {
  readonly key: Int32Array;
  readonly cells: number;
  readonly positions: number;
  readonly tile?: Tile;
};

/** Spans laid end to end. Lengths and offsets count entries of `tokens`; the functions below convert them. */
export interface Spans {
  /** All the keys. Two prompts have the same KV state for as far as these agree. */
  readonly tokens: Int32Array;
  /** The spans that are not text. Each is reused whole or not at all. */
  readonly media: readonly (Span & { readonly start: number; readonly end: number })[];
}

export function textSpan(tokens: Int32Array): Span {
  return { key: tokens, cells: tokens.length, positions: tokens.length };
}

export function joinSpans(spans: readonly Span[]): Spans {
  let end = 0;
  const media = [];
  for (const span of spans) {
    end += span.key.length;
    if ((span.key[0] ?? 0) < 0) media.push({ ...span, start: end - span.key.length, end });
  }
  return { tokens: joinTokens(spans.map(({ key }) => key)), media };
}

/** The room in the pool, and in the window, that the first `length` tokens take. */
export function cellsOf({ tokens, media }: Spans, length: number = tokens.length): number {
  return media.reduce((sum, { key, cells, end }) => (end <= length ? sum + cells - key.length : sum), length);
}

/** The position that follows the first `length` tokens, which is what llama.cpp cuts and copies by. */
export function positionAt({ media }: Spans, length: number): number {
  return media.reduce((sum, { key, positions, end }) => (end <= length ? sum + positions - key.length : sum), length);
}

/** The longest prefix, of at most `length` tokens, that does not end inside media. */
export function wholeSpans({ media }: Spans, length: number): number {
  return media.find(({ start, end }) => start < length && length < end)?.start ?? length;
}

/** Where the run of text, or the one media span, at `offset` ends. */
export function stretchEnd({ tokens, media }: Spans, offset: number): number {
  const next = media.find(({ end }) => end > offset);
  return next === undefined ? tokens.length : next.start > offset ? next.start : next.end;
}
