import type { TokenText } from "../llama/token-text";
import type { Retained, Spellings } from "./fragments";

/** Where a part of a reply landed in the prompt. */
export interface Anchor {
  offset: number;
  /** That part, from its first visible character. */
  text: string;
  /** The whole reply as it was generated. */
  tokens: readonly number[];
}

const PROBE_LENGTH = 32;

/**
 * A model may spell text in other tokens than the tokenizer would, and its own are the ones in the
 * cache. Around each anchor, this keeps those for as far as the template repeats them.
 */
export function retainGenerated(prompt: string, anchors: Anchor[], spellings: Spellings, vocab: TokenText): Retained[] {
  const { genuine } = spellings;
  const retained: Retained[] = [];
  const inMarkup = new Uint8Array(prompt.length);
  for (const [start, end] of genuine) inMarkup.fill(1, start, end);
  for (const { offset, text, tokens } of anchors.toSorted((a, b) => a.offset - b.offset)) {
    const floor = retained.at(-1)?.end ?? 0;
    if (offset < floor || !tokens.every((token) => token < vocab.tokenizer.size)) continue;
    const pieces = vocab.spell(tokens);
    const lead = pieces.join("").indexOf(text.slice(0, PROBE_LENGTH).trimEnd());
    if (lead < 0) continue;

    const starts = [offset - lead];
    for (const piece of pieces) starts.push(starts.at(-1)! + piece.length);
    // The template's markup must stay markup, and only the template's may be a control token.
    const isRepeated = (index: number): boolean => {
      const [start, end] = [starts[index]!, starts[index + 1]!];
      if (start < floor || !prompt.startsWith(pieces[index]!, start)) return false;
      if (genuine.get(start) === end) return true;
      for (let at = start; at < end; at++) if (inMarkup[at]) return false;
      return !vocab.tokenizer.isControl(tokens[index]!);
    };
    let first = starts.findIndex((start) => start >= offset);
    let last = first;
    while (first > 0 && isRepeated(first - 1)) first--;
    while (last < tokens.length && isRepeated(last)) last++;
    // An empty piece is the unfinished start of a character, and belongs with the token after it.
    while (last > first && pieces[last - 1] === "") last--;
    while (first < last && first > 0 && pieces[first - 1] === "") first++;
    if (last > first) retained.push({ start: starts[first]!, end: starts[last]!, tokens: tokens.slice(first, last) });
  }
  return retained;
}
