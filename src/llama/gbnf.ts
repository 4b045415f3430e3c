// XGrammar reads a dialect of GBNF. This rewrites llama.cpp's into it, and keeps each line's number.
import { KvchatError } from "../core/errors";
import { characterClass, escaped } from "../schema/rules";

const PIECE = /"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|!?<[^>]*>|#[^\n]*|::=|\{[^}]*\}|[\w-]+(?:[ \t]*::=)?|\s+|./gsu;
const CHARACTER = /\\x[\da-f]{2}|\\U[\da-f]{8}|\\u[\da-f]{4}|\\.|./gisu;
const ESCAPES: Record<string, string> = { t: "\t", r: "\r", n: "\n" };
const LAST = 0x10ffff;
const SURROGATES = { min: 0xd800, max: 0xdfff };

type Range = { min: number; max: number };

/** `tokenOf` gives the one token that spells a text such as `<think>`. */
export function toMatcherDialect(grammar: string, tokenOf: (text: string) => number | undefined): string {
  const out: string[] = [];
  const groupStarts: number[] = [];
  /** Where the last element starts in `out`; undefined while an alternative has none. */
  let element: number | undefined;
  let [isInRule, isRepeated] = [false, false];
  const endAlternative = (): void => {
    if (isInRule && element === undefined) out.push(' ""');
    element = undefined;
  };
  let space = "";
  for (const [piece] of grammar.matchAll(PIECE)) {
    if (/^[\s#]/.test(piece)) {
      space += piece.replace(/[^\n]+/g, "");
      continue;
    }
    const isRuleStart = /.::=$/.test(piece);
    if (isRuleStart || piece === "|" || piece === ")") endAlternative();
    out.push(space || " ");
    space = "";
    if (isRuleStart) {
      out.push(`${ruleName(piece.slice(0, -3).trim())} ::=`);
      isInRule = true;
    } else if (/^[*+?{]/.test(piece)) {
      // XGrammar takes one repetition for each element.
      if (isRepeated && element !== undefined) {
        out[element] = `(${out[element]}`;
        out.push(")");
      }
      out.push(piece);
      isRepeated = true;
    } else {
      if (piece === "(") groupStarts.push(out.length);
      element = piece === ")" ? groupStarts.pop() : piece === "(" || piece === "|" ? undefined : out.length;
      out.push(elementOf(piece, tokenOf));
      isRepeated = false;
    }
  }
  endAlternative();
  return out.join("");
}

/** Some names that GBNF allows mean something else to XGrammar. */
function ruleName(name: string): string {
  return /^([\d-]|(true|false|Regex|Substring|(Exclude)?Token|(Token)?TagDispatch)$)/.test(name) ? `_${name}` : name;
}

function elementOf(piece: string, tokenOf: (text: string) => number | undefined): string {
  if (piece === ".") return classOf([], true);
  if (/^[\w-]/.test(piece)) return ruleName(piece);
  if (piece.length === 1) return piece;
  if (piece.startsWith('"')) return `"${charactersOf(piece.slice(1, -1)).map(codePointOf).map(escaped).join("")}"`;
  if (piece.startsWith("[")) return classOf(rangesOf(piece.replace(/^\[\^?|\]$/g, "")), piece.startsWith("[^"));
  const [, negation, spelling = "", id] = /^(!?)(<(?:\[(\d+)\]|.*)>)$/s.exec(piece) ?? [];
  if (!spelling) return piece;
  const token = id ?? tokenOf(spelling);
  if (token === undefined) throw invalidGrammar(`${spelling} is not one token of this model`);
  return `${negation ? "ExcludeToken" : "Token"}(${token})`;
}

function charactersOf(text: string): string[] {
  return text.match(CHARACTER) ?? [];
}

function codePointOf(character: string): number {
  const [first, second = ""] = character;
  if (first !== "\\") return character.codePointAt(0) ?? 0;
  if (character.length <= 2 && /[^trn\\"[\]-]/.test(second)) throw invalidGrammar(`${character} is not a known escape`);
  if (character.length === 2) return (ESCAPES[second] ?? second).charCodeAt(0);
  return Math.min(Number.parseInt(character.slice(2), 16) || 0, LAST);
}

function rangesOf(text: string): Range[] {
  const characters = charactersOf(text);
  const ranges: Range[] = [];
  for (let at = 0; at < characters.length; at++) {
    const min = codePointOf(characters[at] ?? "");
    if (characters[at + 1] === "-" && at + 2 < characters.length) at += 2;
    ranges.push({ min, max: codePointOf(characters[at] ?? "") });
  }
  return ranges;
}

/** XGrammar negates only ASCII, so a negated class is written as the ranges that remain. */
function classOf(ranges: readonly Range[], isNegated: boolean): string {
  if (!isNegated) return characterClass(ranges);
  const remaining: Range[] = [];
  let next = 0;
  for (const { min, max } of [...ranges, SURROGATES, { min: LAST + 1, max: LAST + 1 }].sort((a, b) => a.min - b.min)) {
    if (min > next) remaining.push({ min: next, max: min - 1 });
    next = Math.max(next, max + 1);
  }
  return characterClass(remaining);
}

function invalidGrammar(fault: string): KvchatError {
  return new KvchatError("INVALID_ARGUMENT", `The grammar is not valid GBNF: ${fault}`);
}
