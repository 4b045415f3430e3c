import type { Tokenizer } from "../llama/tokenizer";

const PUNCTUATION = /[^\p{L}\p{N}\s▁]/u;

/** The tokens that give a prompt its structure: control tokens, and added ones such as `<think>`. */
export class Markup {
  /** Every spelling holds one of these characters, so text without them cannot form one. */
  readonly guards: ReadonlySet<string>;
  /** The characters of spellings that no ordinary name has. */
  readonly brackets: ReadonlySet<string>;
  readonly #tokens = new Set<number>();
  readonly #spellings = new Set<string>();
  readonly #words: ReadonlySet<string>;
  readonly #lengths: number[];
  readonly #openings: RegExp;

  constructor(tokenizer: Tokenizer) {
    for (let token = 0; token < tokenizer.size; token++) {
      const control = tokenizer.isControl(token);
      if (!control && !tokenizer.isUserDefined(token)) continue;
      const spelling = tokenizer.decode(Int32Array.of(token), true);
      // Vocabularies also add plain words, single characters and runs of spaces.
      if (control ? spelling.trim() === "" : [...spelling].length < 2 || !PUNCTUATION.test(spelling)) continue;
      this.#tokens.add(token);
      this.#spellings.add(spelling);
    }
    const spellings = [...this.#spellings];
    this.guards = new Set(spellings.map((spelling) => (PUNCTUATION.exec(spelling) ?? /\S/u.exec(spelling))![0]));
    this.brackets = new Set(spellings.join("").match(/[^\p{L}\p{N}_.$-]/gu));
    this.#words = new Set(spellings.map(wordOf));
    this.#lengths = [...new Set(spellings.map(({ length }) => length))].sort((a, b) => b - a);
    this.#openings = anyOf(spellings.map((spelling) => [...spelling][0]!));
  }

  has(token: number): boolean {
    return this.#tokens.has(token);
  }

  isSpelling(text: string): boolean {
    return this.#spellings.has(text);
  }

  /** Whether brackets around the text, as some templates put around argument names, could make markup. */
  isWord(text: string): boolean {
    return text.length <= 64 && this.#words.has(wordOf(text));
  }

  /** The longest spelling at each place where one begins; they may overlap. */
  *find(text: string): Generator<{ start: number; end: number }> {
    for (const { index: start } of text.matchAll(this.#openings)) {
      const length = this.#lengths.find((n) => start + n <= text.length && this.#spellings.has(text.substr(start, n)));
      if (length !== undefined) yield { start, end: start + length };
    }
  }
}

function wordOf(spelling: string): string {
  return spelling.replace(/^\P{L}+|\P{L}+$/gu, "");
}

export function anyOf(characters: Iterable<string>): RegExp {
  const escaped = [...new Set(characters)].map((character) => `\\u{${character.codePointAt(0)!.toString(16)}}`);
  return new RegExp(`[${escaped.join("")}]`, "gu");
}
