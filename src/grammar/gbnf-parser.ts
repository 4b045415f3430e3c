// Reads llama.cpp's GBNF.
import { KvchatError } from "../core/errors";
import { characterClass, escaped } from "./rules";

export type Expression =
  | { kind: "terminal"; text: string }
  | { kind: "rule"; name: string }
  | { kind: "choice"; alternatives: Expression[][] }
  | { kind: "repeat"; repeated: Expression; least: number; most: number };

/** Gives the one token that spells a text such as `<think>`. */
export type TokenOf = (text: string) => number | undefined;
type Range = { min: number; max: number };

const PIECE = /"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|!?<[^>]*>|#[^\r\n]*|\{[^}]*\}|[\w-]+(?:[ \t]*::=)?|\S/gsu;
const CHARACTER = /\\x[\da-fA-F]{2}|\\u[\da-fA-F]{4}|\\U[\da-fA-F]{8}|\\.|./gsu;
const ESCAPES = new Map(
  Object.entries({ t: "\t", r: "\r", n: "\n", "\\": "\\", '"': '"', "[": "[", "]": "]", "-": "-" }),
);
const COUNTS = new Map(Object.entries({ "*": "{0,}", "+": "{1,}", "?": "{0,1}" }));
const LAST = 0x10ffff;
const SURROGATES = { min: 0xd800, max: 0xdfff };
/** Groups and repetitions are parsed and compiled by recursion. */
const MAX_NESTING = 100;

/** Each rule's expression, by name. */
export function parseGbnf(source: string, tokenOf: TokenOf): Map<string, Expression> {
  return new Parser(source, tokenOf).rules();
}

export function invalidGrammar(fault: string): KvchatError {
  return new KvchatError("INVALID_ARGUMENT", `The grammar is not valid GBNF with a root rule: ${fault}`);
}

class Parser {
  readonly #pieces: RegExpExecArray[];
  #at = 0;

  constructor(
    private readonly source: string,
    private readonly tokenOf: TokenOf,
  ) {
    this.#pieces = [...source.matchAll(PIECE)].filter(([piece]) => !piece.startsWith("#"));
  }

  get #next(): string {
    return this.#pieces[this.#at]?.[0] ?? "";
  }

  rules(): Map<string, Expression> {
    const rules = new Map<string, Expression>();
    while (this.#next) {
      if (!this.#next.endsWith("::=")) throw this.#fault('expected a name and "::="');
      rules.set(this.#take().slice(0, -3).trim(), this.#choice(0));
    }
    return rules;
  }

  #take(): string {
    return this.#pieces[this.#at++]?.[0] ?? "";
  }

  #choice(depth: number): Expression {
    const alternatives: Expression[][] = [[]];
    while (this.#next && this.#next !== ")" && !this.#next.endsWith("::=")) {
      if (this.#next !== "|") alternatives.at(-1)?.push(this.#repeated(depth));
      else if (this.#take()) alternatives.push([]);
    }
    return { kind: "choice", alternatives };
  }

  #repeated(depth: number): Expression {
    let repeated = this.#element(depth);
    for (let level = depth; /^[*+?{]/.test(this.#next); this.#take()) {
      this.#checkDepth(++level - 1);
      const [, low, high = low] = /^\{\s*(\d+)\s*(?:,\s*(\d*)\s*)?\}$/.exec(COUNTS.get(this.#next) ?? this.#next) ?? [];
      const [least, most] = [Number(low), high ? Number(high) : Infinity];
      if (!(least <= most)) throw this.#fault("expected a repetition such as {2,5}, with its lower bound first");
      repeated = { kind: "repeat", repeated, least, most };
    }
    return repeated;
  }

  #element(depth: number): Expression {
    const piece = this.#next;
    if (piece !== "(") {
      const element: Expression = /^[\w-]/.test(piece)
        ? { kind: "rule", name: piece }
        : { kind: "terminal", text: this.#terminal(piece) };
      this.#take();
      return element;
    }
    this.#checkDepth(depth + 1);
    this.#take();
    const group = this.#choice(depth + 1);
    if (this.#next !== ")") throw this.#fault('expected ")"');
    this.#take();
    return group;
  }

  #terminal(piece: string): string {
    if (piece === ".") return characterClass(complement([]));
    if (/^".+/s.test(piece))
      return `"${charactersOf(piece.slice(1, -1))
        .map((each) => escaped(this.#codePoint(each)))
        .join("")}"`;
    if (piece.startsWith("[^")) return characterClass(complement(this.#ranges(piece.slice(2, -1))));
    if (/^\[../s.test(piece)) return characterClass(this.#ranges(piece.slice(1, -1)));
    const [, negation, spelling, id] = /^(!?)(<(?:\[(\d+)\]|.*)>)$/s.exec(piece) ?? [];
    if (!spelling) throw this.#fault("expected a string, a class of characters, a token, a name or a group");
    const token = id ?? this.tokenOf(spelling);
    if (token === undefined) throw this.#fault("expected one token of this model");
    return `${negation ? "ExcludeToken" : "Token"}(${token})`;
  }

  #ranges(text: string): Range[] {
    const characters = charactersOf(text);
    const ranges: Range[] = [];
    for (let at = 0; at < characters.length; at++) {
      const min = this.#codePoint(characters[at] ?? "");
      if (characters[at + 1] === "-" && at + 2 < characters.length) at += 2;
      ranges.push({ min, max: this.#codePoint(characters[at] ?? "") });
    }
    return ranges;
  }

  #codePoint(character: string): number {
    if (!character.startsWith("\\")) return character.codePointAt(0) ?? 0;
    const code = ESCAPES.get(character.slice(1))?.charCodeAt(0) ?? Number.parseInt(character.slice(2), 16);
    if (!(code <= LAST)) throw this.#fault(`${character} is not a known escape`);
    return code;
  }

  #checkDepth(depth: number): void {
    if (depth > MAX_NESTING) throw this.#fault(`expected at most ${MAX_NESTING} nested groups`);
  }

  #fault(fault: string): KvchatError {
    const line = this.source.slice(0, this.#pieces[this.#at]?.index).split("\n").length;
    return invalidGrammar(`${fault}, at ${this.#next.slice(0, 40) || "the end"} in line ${line}`);
  }
}

function charactersOf(text: string): string[] {
  return text.match(CHARACTER) ?? [];
}

/** XGrammar negates only ASCII, so a negated class is written as the ranges that remain. */
function complement(ranges: readonly Range[]): Range[] {
  const remaining: Range[] = [];
  let next = 0;
  for (const { min, max } of [...ranges, SURROGATES, { min: LAST + 1, max: LAST + 1 }].sort((a, b) => a.min - b.min)) {
    if (min > next) remaining.push({ min: next, max: min - 1 });
    next = Math.max(next, max + 1);
  }
  return remaining;
}
