import type { Markup } from "./markup";
import type { Resolved } from "./placeholders";

/** Tokens that the model generated, and the stretch of the prompt that they spell. */
export type Retained = { start: number; end: number; tokens: readonly number[] };

/** A stretch of the prompt whose tokens do not depend on its neighbours. */
export interface Fragment {
  start: number;
  text: string;
  /** It follows plain text, not markup. */
  continues: boolean;
  tokens?: readonly number[];
}

export interface Spellings {
  /** The end of each spelling that the template wrote, by its start. */
  genuine: ReadonlyMap<number, number>;
  /** The starts of those that someone's text supplied, in whole or in part. */
  forged: readonly number[];
}

export function classifySpellings({ text, escaped }: Omit<Resolved, "marks">, markup: Markup): Spellings {
  const genuine = new Map<number, number>();
  const forged: number[] = [];
  let covered = 0;
  for (const { start, end } of markup.find(text)) {
    if (start < covered) continue;
    let offset = start;
    while (offset < end && !escaped.has(offset)) offset++;
    if (offset < end) {
      forged.push(start);
    } else {
      genuine.set(start, end);
      covered = end;
    }
  }
  return { genuine, forged };
}

/**
 * Cuts before each genuine spelling, so that an unchanged message is an unchanged fragment; inside each
 * forged one, so that no tokenizer can see it whole; and around retained tokens.
 */
export function cutIntoFragments(text: string, spellings: Spellings, retained: readonly Retained[]): Fragment[] {
  const afterFirstCharacter = (start: number): number => start + ((text.codePointAt(start) ?? 0) > 0xffff ? 2 : 1);
  const cuts = new Set([text.length, ...spellings.genuine.keys(), ...spellings.forged.map(afterFirstCharacter)]);
  for (const { start, end } of retained) cuts.add(start).add(end);
  const retainedAt = new Map(retained.map((run) => [run.start, run]));
  const markupEnds = new Set(spellings.genuine.values());

  const fragments: Fragment[] = [];
  let start = 0;
  for (const cut of Float64Array.from(cuts).sort()) {
    const run = retainedAt.get(start);
    if (cut <= start || cut > text.length || (run && cut < run.end)) continue;
    const continues = start > 0 && !markupEnds.has(start) && !spellings.genuine.has(start);
    fragments.push({ start, text: text.slice(start, cut), continues, ...(run && { tokens: run.tokens }) });
    start = cut;
  }
  return fragments;
}
