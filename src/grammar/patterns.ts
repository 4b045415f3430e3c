// Regular expressions as an automaton: a state is what the rest of the text must match.
import type { CharSet, Concatenation, Element, NoParent } from "refa";
import { KvchatError } from "../core/errors";
import { type Effort, TooComplex } from "./effort";

export interface Pattern {
  source: string;
  /** If not, the text must not match. */
  matches: boolean;
}

export type State = { readonly id: number; readonly accepts: boolean } & (
  | { readonly kind: "character"; readonly set: CharSet; readonly next: Rest }
  | { readonly kind: "any" | "all"; readonly parts: readonly State[] }
  | { readonly kind: "not"; readonly part: State }
);

/** The state after some character, or at the start of the text. `^` and `\b` depend on which. */
type Rest = (previous: number | undefined) => State;
type Alternatives = readonly NoParent<Concatenation>[];

export const NOTHING: State = { id: 0, accepts: false, kind: "any", parts: [] };
const ANYTHING: State = { id: 1, accepts: true, kind: "all", parts: [] };
const MOST_DEPTH = 500;

export class PatternAutomaton {
  readonly start: State;
  /** All characters, in groups that no pattern tells apart. */
  readonly #groups: readonly CharSet[];
  readonly #refa: typeof import("refa") = require("refa");
  readonly #everything = this.#refa.CharSet.all(0x10ffff);
  readonly #sets = new Set([this.#everything]);
  readonly #states = new Map<string, State>();
  readonly #edges = new Map<State, Map<State, CharSet>>();
  #lastId = ANYTHING.id;
  #depth = 0;

  /** Throws `TooComplex` for a back reference, or a lookbehind of more than one character. */
  constructor(
    patterns: readonly Pattern[],
    private readonly effort: Effort,
  ) {
    const starts = patterns.map(({ source, matches }) => {
      const here = this.#either(this.#parse(source), () => ANYTHING);
      // A pattern may match anywhere, unless it is anchored.
      const anywhere: Rest = (previous) => this.#join("any", [here(previous), later]);
      const later = /^\^[^|]*$/.test(source) ? NOTHING : this.#character(this.#everything, anywhere);
      return matches ? anywhere(undefined) : this.#not(anywhere(undefined));
    });
    this.start = this.#join("all", starts);
    this.#groups = new this.#refa.CharBase(this.#sets).sets;
  }

  /** The states that follow, each with the characters that lead there. */
  edgesOf(state: State): Map<State, CharSet> {
    const known = this.#edges.get(state);
    if (known) return known;
    const edges = new Map<State, CharSet>();
    for (const group of this.#groups) {
      const next = this.#after(state, group.ranges[0]?.min ?? 0);
      if (next !== NOTHING) edges.set(next, edges.get(next)?.union(group) ?? group);
    }
    this.#edges.set(state, edges);
    return edges;
  }

  #after(state: State, character: number): State {
    this.effort.spend(0.05);
    if (state.kind === "character") return state.set.has(character) ? state.next(character) : NOTHING;
    if (state.kind === "not") return this.#not(this.#after(state.part, character));
    return this.#join(
      state.kind,
      state.parts.map((part) => this.#after(part, character)),
    );
  }

  #parse(source: string): Alternatives {
    this.effort.spend(source.length);
    try {
      return this.#refa.JS.Parser.fromLiteral({ source, flags: "u" }).parse({ backreferences: "unknown" }).expression
        .alternatives;
    } catch (cause) {
      if (!(cause instanceof SyntaxError)) throw new TooComplex();
      throw new KvchatError("INVALID_ARGUMENT", `The schema's pattern is not valid. ${cause.message}`, { cause });
    }
  }

  #either(alternatives: Alternatives, then: Rest): Rest {
    const rests = alternatives.map(({ elements }) =>
      elements.reduceRight((rest, each) => this.#element(each, rest), then),
    );
    return (previous) => {
      // Optional parts in a row recurse, without taking a character.
      this.effort.spend(0.1 * rests.length);
      if (++this.#depth > MOST_DEPTH) throw new TooComplex();
      const state = this.#join(
        "any",
        rests.map((rest) => rest(previous)),
      );
      this.#depth--;
      return state;
    };
  }

  #element(element: NoParent<Element>, then: Rest): Rest {
    this.effort.spend();
    if (element.type === "Unknown") throw new TooComplex();
    if (element.type === "Alternation") return this.#either(element.alternatives, then);
    if (element.type === "Quantifier") return this.#repeated(element.alternatives, element.min, element.max, then);
    if (element.type === "CharacterClass") {
      const state = this.#character(element.characters, then);
      return () => state;
    }
    if (element.kind === "ahead") {
      const ahead = this.#either(element.alternatives, () => ANYTHING);
      return (previous) =>
        this.#join("all", [element.negate ? this.#not(ahead(previous)) : ahead(previous), then(previous)]);
    }
    const sets = element.alternatives.map(({ elements: [only, ...more] }) => {
      if (only?.type !== "CharacterClass" || more.length > 0) throw new TooComplex();
      this.#sets.add(only.characters);
      return only.characters;
    });
    return (previous) => {
      const isBehind = previous !== undefined && sets.some((set) => set.has(previous));
      return isBehind === element.negate ? NOTHING : then(previous);
    };
  }

  #repeated(alternatives: Alternatives, least: number, most: number, then: Rest): Rest {
    const orStop =
      (more: Rest): Rest =>
      (previous) =>
        this.#join("any", [then(previous), more(previous)]);
    let rest = then;
    if (most === Infinity) {
      let isInside = false;
      // A round that takes no character adds nothing.
      const round = this.#either(alternatives, (previous) => (isInside ? NOTHING : loop(previous)));
      const loop: Rest = orStop((previous) => {
        isInside = true;
        const state = round(previous);
        isInside = false;
        return state;
      });
      rest = loop;
    }
    this.effort.spend(most === Infinity ? least : most);
    for (let count = least; count < most && most < Infinity; count++) rest = orStop(this.#either(alternatives, rest));
    for (let count = 0; count < least; count++) rest = this.#either(alternatives, rest);
    return rest;
  }

  #character(set: CharSet, next: Rest): State {
    this.#sets.add(set);
    return { id: ++this.#lastId, accepts: false, kind: "character", set, next };
  }

  #not(part: State): State {
    if (part === NOTHING || part === ANYTHING) return part === NOTHING ? ANYTHING : NOTHING;
    return this.#interned(`not ${part.id}`, (id) => ({ id, accepts: !part.accepts, kind: "not", part }));
  }

  /** Equal combinations become one object, which keeps the number of states finite. */
  #join(kind: "any" | "all", given: readonly State[]): State {
    const [neutral, decisive] = kind === "any" ? [NOTHING, ANYTHING] : [ANYTHING, NOTHING];
    const found = new Set<State>();
    for (const state of given) {
      if (state === decisive) return decisive;
      for (const part of state.kind === kind ? state.parts : [state]) found.add(part);
    }
    const parts = [...found].sort((a, b) => a.id - b.id);
    this.effort.spend(0.05 * parts.length);
    if (parts.length < 2) return parts[0] ?? neutral;
    const accepts = parts[kind === "any" ? "some" : "every"]((part) => part.accepts);
    return this.#interned(`${kind} ${parts.map(({ id }) => id)}`, (id) => ({ id, accepts, kind, parts }));
  }

  #interned(key: string, create: (id: number) => State): State {
    const state = this.#states.get(key) ?? create(++this.#lastId);
    this.#states.set(key, state);
    return state;
  }
}
