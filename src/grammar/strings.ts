import type { CharSet } from "refa";
import type { JsonObject } from "../core/json";
import { attempt, type Effort } from "./effort";
import { patternOfFormat } from "./formats";
import { simpleNegation } from "./negation";
import { type Pattern, PatternAutomaton, type State } from "./patterns";
import { characterClass, literal, productive, Rule, repeat, type Term } from "./rules";
import { numbersOf } from "./subschemas";

export interface StringLimits {
  patterns: Pattern[];
  formats: Pattern[];
  least: number;
  most: number;
}

const MOST_STEPS = 100_000;
/** Counting multiplies the states of a format, whose values are hardly ever longer than this. */
const LONGEST_COUNTED_FORMAT = 128;
/** A class such as `\p{L}` has hundreds, and is worth a rule of its own. */
const MOST_INLINE_RANGES = 16;
const QUOTE = literal('"');
/** The characters that JSON takes as they are. */
const PLAIN = [
  { min: 0x20, max: 0x21 },
  { min: 0x23, max: 0x5b },
  { min: 0x5d, max: 0xd7ff },
  { min: 0xe000, max: 0x10ffff },
];
const HEX = "[0-9a-fA-F]";
/** A surrogate comes only in a pair, which counts as one character. */
const ESCAPE = new Rule([
  ['["\\\\/bfnrt]'],
  [`"u" ([0-9a-cefA-CEF] ${HEX} | [dD] [0-7]) ${HEX} ${HEX}`],
  [`"u" [dD] [89abAB] ${HEX} ${HEX} "\\\\u" [dD] [c-fC-F] ${HEX} ${HEX}`],
]);
const CHARACTER: Term[][] = [[characterClass(PLAIN)], [literal("\\"), ESCAPE]];

export function readStringLimits(parts: readonly JsonObject[]): StringLimits {
  const patternsIn = (sources: unknown[], matches: boolean): Pattern[] =>
    [...new Set(sources)].flatMap((source) => (typeof source === "string" ? [{ source, matches }] : []));
  const formats = patternsIn(
    parts.map(({ format }) => patternOfFormat(String(format))),
    true,
  );
  const most = Math.min(...numbersOf(parts, "maxLength"));
  return {
    patterns: [
      ...patternsIn(
        parts.map(({ pattern }) => pattern),
        true,
      ),
      ...patternsIn(
        parts.map((part) => simpleNegation(part)?.pattern),
        false,
      ),
    ],
    formats,
    least: Math.max(0, ...numbersOf(parts, "minLength")),
    most: formats.length > 0 && most > LONGEST_COUNTED_FORMAT ? Infinity : most,
  };
}

/** What would take too many states is left to validation: first the greatest length, and then the patterns. */
export async function stringRule(limits: StringLimits, effort: Effort): Promise<Rule> {
  const { patterns, formats, least, most } = limits;
  if (least > most) return new Rule();
  for (const longest of patterns.length + formats.length > 0 ? new Set([most, Infinity]) : []) {
    const rule = await attempt(() => matching([...patterns, ...formats], least, longest, effort.part(MOST_STEPS)));
    // If the whole has run out, this string was not too complex, and must not get a weaker rule.
    effort.spend(0);
    if (rule === undefined) continue;
    // The string may be one of a format's rarer spellings.
    return formats.length === 0 || productive([rule]).has(rule) ? rule : stringRule({ ...limits, formats: [] }, effort);
  }
  if (least > 0 || most < Infinity) return new Rule([[QUOTE, repeat(new Rule(CHARACTER), least, most), QUOTE]]);
  const rest = new Rule();
  rest.alternatives = [[QUOTE], ...CHARACTER.map((character) => [...character, rest])];
  return new Rule([[QUOTE, rest]]);
}

async function matching(patterns: readonly Pattern[], least: number, most: number, effort: Effort): Promise<Rule> {
  const automaton = new PatternAutomaton(patterns, effort);
  const places = new Map<string, { state: State; length: number; rule: Rule }>();
  const ruleAt = (state: State, written: number): Rule => {
    const length = most < Infinity ? written : Math.min(written, least);
    const key = `${state.id} ${length}`;
    const place = places.get(key) ?? { state, length, rule: new Rule() };
    places.set(key, place);
    return place.rule;
  };
  const spelt = new Map<CharSet, Term[]>();
  const start = ruleAt(automaton.start, 0);
  for (const { state, length, rule } of places.values()) {
    const steps = [...(length < most ? automaton.edgesOf(state) : [])].flatMap(([next, set]) => {
      const texts = spelt.get(set) ?? spellings(set, effort);
      spelt.set(set, texts);
      return texts.map((text) => [text, ruleAt(next, length + 1)]);
    });
    rule.alternatives = state.accepts && length >= least ? [[QUOTE], ...steps] : steps;
    effort.spend(10 + 3 * steps.length);
    await effort.rest();
  }
  return new Rule([[QUOTE, start]]);
}

/** The ways to write one of these characters in a JSON string. Rare control characters are only a last resort. */
function spellings(set: CharSet, effort: Effort): Term[] {
  effort.spend(set.ranges.length);
  const plain = PLAIN.flatMap((range) => set.intersect(range).ranges);
  const escapeOf = (character: string): string => JSON.stringify(character).slice(1, -1);
  const letters = [...'"\\\n\t\r'].flatMap((each) => (set.has(each.charCodeAt(0)) ? [escapeOf(each).slice(1)] : []));
  const usual = [
    ...(plain.length > 0
      ? [plain.length > MOST_INLINE_RANGES ? new Rule([[characterClass(plain)]]) : characterClass(plain)]
      : []),
    ...(letters.length > 0 ? [`${literal("\\")} [${letters.join("").replace("\\", "\\\\")}]`] : []),
  ];
  return usual.length > 0 ? usual : [literal(escapeOf(String.fromCodePoint(set.ranges[0]?.min ?? 0)))];
}
