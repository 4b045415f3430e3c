import type { Tokenizer } from "../llama/tokenizer";
import type { RunningJob } from "./job";
import { type Drafter, type Guess, guessOf, type IsWorthMore } from "./speculator";

/** The text is certain, but the model may space it or split it into tokens differently. */
const PRIOR = 0.9;
const MOST_CHARACTERS = 96;
/** How far back to look for the reply's way of spacing. */
const RECENT_TOKENS = 96;
const PUNCTUATION = '":,{}[]';
/** If one of these may come, the model has a real choice. */
const CONTENT = "aA0159-tfn";

/** Guesses the text that a grammar forces, such as keys and punctuation. Where there is none, `otherwise` guesses. */
export class GrammarDrafter implements Drafter {
  constructor(
    private readonly tokenizer: Tokenizer,
    private readonly otherwise: Drafter,
  ) {}

  guess(running: RunningJob, isWorthMore: IsWorthMore): ReturnType<Drafter["guess"]> {
    return this.#forced(running) ?? this.otherwise.guess(running, isWorthMore);
  }

  purge(): void {
    this.otherwise.purge?.();
  }

  dispose(): Promise<void> {
    return this.otherwise.dispose();
  }

  #forced({ job }: RunningJob): Guess | undefined {
    const sampler = job.output?.sampler;
    if (sampler?.forcedAfter("") === undefined) return undefined;
    const recent = job.contents.tokens.subarray(Math.max(job.promptLength, job.length - RECENT_TOKENS), job.length);
    const text = forcedText((more) => sampler.forcedAfter(more), this.tokenizer.decode(recent));
    if (text === "") return undefined;
    return guessOf(this.tokenizer.encode(text, { continues: true, parseSpecial: true }), PRIOR);
  }
}

/** JSON's white space is the model's choice, so it is guessed from `said`, to reach the forced text behind it. */
function forcedText(forcedAfter: (text: string) => string | undefined, said: string): string {
  let text = "";
  const mayFollow = (character: string): boolean => forcedAfter(text + character) !== undefined;
  while (text.length < MOST_CHARACTERS) {
    const [whole = "", broken] = (forcedAfter(text) ?? "").split("\uFFFD");
    text += whole;
    if (broken !== undefined) break;
    const content = [...CONTENT].find(mayFollow);
    const marks = content ? [] : [...PUNCTUATION].filter(mayFollow);
    // A space before a digit is a token of its own, while one before a word is a part of the word's.
    const next = marks.length === 1 ? marks.join("") : /\d/.test(content ?? "") ? "" : undefined;
    const space = next === undefined ? undefined : nextSpace(said + text);
    if (space === undefined || !mayFollow(space + next)) break;
    text += space + next;
    if (next === "") break;
  }
  return text;
}

/** The rest of the white space that has been following this kind of mark. Undefined if there is no telling. */
function nextSpace(text: string): string | undefined {
  const before = text.trimEnd();
  const lastOf = (pattern: RegExp): string | undefined => Array.from(before.matchAll(pattern)).at(-1)?.[1];
  const habits: Record<string, string | undefined> = {
    ":": lastOf(/":(\s*)\S/g) ?? " ",
    ",": lastOf(/(?:,|\{(?=\s))(\s*)"/g) ?? " ",
    "{": lastOf(/\{(\s*)"/g),
  };
  const mark = before.at(-1) ?? "";
  const [habit, begun] = [mark in habits ? habits[mark] : "", text.slice(before.length)];
  return habit?.startsWith(begun) ? habit.slice(begun.length) : begun ? "" : undefined;
}
