// A grammar as a graph of rules, and its text in the dialect that XGrammar reads.
import { KvchatError } from "../core/errors";

/** A string is grammar text that names no rule. */
export type Term = string | Rule | { readonly repeated: Rule; readonly least: number; readonly most: number };

export class Rule {
  /** With none, the rule matches nothing. */
  constructor(public alternatives: readonly (readonly Term[])[] = []) {}
}

/** A longer repetition outlasts any reply. */
const ENDLESS = 2 ** 24;
/** XGrammar follows a long repetition in over a hundred ways at once, so it is counted in blocks of this size. */
const BLOCK = 32;

export const SPACE: Rule = new Rule([[], ['" "'], ['"\\n"{1,2} [ \\t]{0,20}']]);

/** Unlike `\x`, these escapes end at a fixed length. */
export function escaped(codePoint: number): string {
  const isPlain = /[\w ,:{}]/.test(String.fromCodePoint(codePoint));
  return isPlain ? String.fromCodePoint(codePoint) : `\\U${codePoint.toString(16).padStart(8, "0")}`;
}

export function literal(text: string): string {
  return `"${Array.from(text, (character) => escaped(character.codePointAt(0) ?? 0)).join("")}"`;
}

export function characterClass(ranges: readonly { min: number; max: number }[]): string {
  return `[${ranges.map(({ min, max }) => (min === max ? escaped(min) : `${escaped(min)}-${escaped(max)}`)).join("")}]`;
}

export function repeat(repeated: Rule, fewest: number, greatest: number): Rule {
  const [least, most] = [Math.min(Math.max(0, fewest), ENDLESS), greatest > ENDLESS ? Infinity : greatest];
  if (least > most) return new Rule();
  if (least <= BLOCK && (most <= BLOCK || most === Infinity))
    return new Rule([
      ...(least === 0 ? [[]] : []),
      ...(most > 0 ? [[{ repeated, least: Math.max(1, least), most }]] : []),
    ]);
  const block = repeat(repeated, BLOCK, BLOCK);
  const blocks = (count: number): Rule => repeat(block, count, count);
  const [whole, rest] = [Math.floor((least || most) / BLOCK), (least || most) % BLOCK];
  if (least > 0) return new Rule([[blocks(whole), repeat(repeated, rest, rest), repeat(repeated, 0, most - least)]]);
  return new Rule([
    [repeat(block, 0, whole - 1), repeat(repeated, 0, BLOCK - 1)],
    [blocks(whole), repeat(repeated, 0, rest)],
  ]);
}

/** One of many texts, each with what follows it. They share their beginnings, so matching does not try them all. */
export function oneOfTexts(entries: readonly (readonly [text: string, then: readonly Term[]])[]): Rule {
  const groups = new Map<number | undefined, (typeof entries)[number][]>();
  for (const entry of entries) {
    const first = entry[0].codePointAt(0);
    groups.get(first)?.push(entry) ?? groups.set(first, [entry]);
  }
  const alternativesOf = (group: typeof entries): (readonly Term[])[] => {
    const [text = ""] = group[0] ?? [];
    if (text === "" || group.length === 1) return group.map(([whole, then]) => [literal(whole), ...then]);
    let shared = 0;
    for (const character of text) {
      if (!group.every(([other]) => other.startsWith(character, shared))) break;
      shared += character.length;
    }
    return [[literal(text.slice(0, shared)), oneOfTexts(group.map(([other, then]) => [other.slice(shared), then]))]];
  };
  return new Rule([...groups.values()].flatMap(alternativesOf));
}

function rulesIn(terms: readonly Term[]): Rule[] {
  return terms.flatMap((term) => (typeof term === "string" ? [] : [term instanceof Rule ? term : term.repeated]));
}

/** The rules, reachable from `roots`, that match some text. */
export function productive(roots: readonly Rule[]): Set<Rule> {
  const users = new Map<Rule, { rule: Rule; missing: number }[]>(roots.map((root) => [root, []]));
  const found = new Set<Rule>();
  // Both loops also visit what they add.
  for (const [rule] of users) {
    for (const needed of rule.alternatives.map(rulesIn)) {
      const user = { rule, missing: needed.length };
      if (needed.length === 0) found.add(rule);
      for (const each of needed) users.get(each)?.push(user) ?? users.set(each, [user]);
    }
  }
  for (const rule of found) for (const user of users.get(rule) ?? []) if (--user.missing === 0) found.add(user.rule);
  return found;
}

/** A line for each rule, without the alternatives that could never be finished. */
export function* printRules(root: Rule): Generator<string> {
  const alive = productive([root]);
  if (!alive.has(root)) throw new KvchatError("INVALID_ARGUMENT", "No text can match the grammar");
  // XGrammar gives the root no shortcut for recursion, so it only names the real one.
  yield "root ::= r0";
  const names = new Map([[root, "r0"]]);
  const textOf = (term: Term): string => {
    if (typeof term === "string") return term;
    if (!(term instanceof Rule))
      return `${textOf(term.repeated)}{${term.least},${term.most < Infinity ? term.most : ""}}`;
    if (!names.has(term)) names.set(term, `r${names.size}`);
    return names.get(term) ?? "";
  };
  for (const [rule, name] of names) {
    const kept = rule.alternatives.filter((terms) => rulesIn(terms).every((each) => alive.has(each)));
    yield `${name} ::= ${kept.map((terms) => terms.map(textOf).join(" ") || '""').join(" | ")}`;
  }
}
