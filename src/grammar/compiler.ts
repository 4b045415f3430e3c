import type { Json, JsonObject } from "../core/json";
import { arrayRule } from "./arrays";
import { type Choice, Choices, type Reading } from "./choices";
import type { Effort } from "./effort";
import { numberRule, readNumberLimits } from "./numbers";
import { objectRule } from "./objects";
import { literal, oneOfTexts, Rule, SPACE, type Term } from "./rules";
import { readStringLimits, stringRule } from "./strings";
import { constantsOf, isObject, type Subschema } from "./subschemas";
import { intendedKinds, type Kind, kindsOf } from "./types";
import type { SchemaDocument } from "./validation";

/** Keywords that say nothing about a value, or whose schemas are parts in their own right. */
const SILENT = /^(\$\w+|allOf|definitions|title|description|default|examples|deprecated|readOnly|writeOnly)$/;
/** What a rule counts for, in steps, with the work of printing and compiling it. */
const RULE_STEPS = 20;

/** The rules for strings and numbers, by their limits. All schemas of one grammar share them. */
export type ScalarRules = Map<string, Rule>;

/** Writes the rules for one document's schemas. */
export class SchemaCompiler {
  readonly #choices: Choices;
  readonly #ids = new Map<object, number>();
  readonly #rules = new Map<string, Rule>();
  readonly #pending: (() => Promise<void>)[] = [];

  constructor(
    readonly document: SchemaDocument,
    readonly effort: Effort,
    private readonly scalars: ScalarRules,
    readonly reading: Reading,
  ) {
    this.#choices = new Choices(document, effort, reading);
  }

  /** The rule for a value that satisfies all of `schemas`. It stays empty until `finish`. */
  ruleFor(schemas: readonly Subschema[], made: readonly Choice[] = []): Rule {
    const parts = this.#choices.partsOf(schemas)?.filter((part) => !Object.keys(part).every((key) => SILENT.test(key)));
    if (parts === undefined || kindsOf(parts).length === 0) return new Rule();
    const key = [...parts, ...made]
      .map((each) => this.#idOf(each))
      .sort()
      .join();
    return this.later(this.#rules, key, () => this.#alternativesFor(parts, made));
  }

  /** The rule that `rules` has under `key`. A new one is defined in its turn, so it may refer to itself. */
  later(rules: Map<string, Rule>, key: string, define: () => Term[][] | Promise<Term[][]>): Rule {
    const known = rules.get(key);
    if (known) return known;
    this.effort.spend(RULE_STEPS);
    const rule = new Rule();
    rules.set(key, rule);
    this.#pending.push(async () => {
      rule.alternatives = await define();
    });
    return rule;
  }

  async finish(): Promise<void> {
    for (let define = this.#pending.pop(); define; define = this.#pending.pop()) {
      await define();
      await this.effort.rest();
    }
  }

  async #alternativesFor(parts: readonly JsonObject[], made: readonly Choice[]): Promise<Term[][]> {
    const listing = parts.find(constantsOf);
    if (listing) {
      // Checking each value against its own list, or against all branches of a choice, would take quadratic time.
      const checked = parts.map((part) => {
        const { $ref: _target, allOf: _parts, enum: listed, anyOf, oneOf, ...rest } = part;
        const isOpen = this.#choices.of(part).some((choice) => !made.includes(choice));
        return { ...rest, ...(isOpen && { anyOf, oneOf }), enum: listed === constantsOf(listing) ? undefined : listed };
      });
      return this.#listed(this.document.admitted(constantsOf(listing) ?? [], checked));
    }
    const choice = parts.flatMap((part) => this.#choices.of(part)).find((each) => !made.includes(each));
    if (choice) return choice.map((option) => [this.ruleFor([...parts, option], [...made, choice])]);
    const kinds = this.reading === "literal" ? kindsOf(parts) : intendedKinds(parts);
    const rules: Term[][] = [];
    // The rule for fractions takes integers too.
    for (const kind of kinds)
      if (kind !== "integer" || !kinds.includes("fraction")) rules.push([await this.#ofKind(kind, parts)]);
    return rules;
  }

  async #ofKind(kind: Kind, parts: readonly JsonObject[]): Promise<Term> {
    if (kind === "object") return objectRule(parts, this);
    if (kind === "array") return arrayRule(parts, this);
    if (kind === "boolean") return '("true" | "false")';
    if (kind === "null") return '"null"';
    if (kind === "string") return this.#scalar(readStringLimits(parts), stringRule);
    return this.#scalar(readNumberLimits(parts, kind === "integer"), numberRule);
  }

  async #scalar<Limits>(limits: Limits, write: (limits: Limits, effort: Effort) => Promise<Rule>): Promise<Rule> {
    const key = JSON.stringify(limits);
    const rule = this.scalars.get(key) ?? (await write(limits, this.effort));
    this.scalars.set(key, rule);
    return rule;
  }

  #listed(values: readonly Json[]): Term[][] {
    this.effort.spend(values.length * RULE_STEPS);
    const isScalar = (value: Json): boolean => value === null || typeof value !== "object";
    const scalars = oneOfTexts(values.filter(isScalar).map((value) => [JSON.stringify(value), []]));
    return [[scalars], ...values.filter((value) => !isScalar(value)).map(spelling)];
  }

  #idOf(object: object): number {
    if (!this.#ids.has(object)) this.#ids.set(object, this.#ids.size);
    return this.#ids.get(object) ?? 0;
  }
}

function spelling(value: Json | undefined): Term[] {
  const enclosed = (open: string, members: Term[][], close: string): Term[] => [
    open,
    ...members.flatMap((member, index) => [...(index > 0 ? ['","'] : []), SPACE, ...member]),
    SPACE,
    close,
  ];
  if (Array.isArray(value)) return enclosed('"["', value.map(spelling), '"]"');
  if (!isObject(value)) return [literal(JSON.stringify(value))];
  const members = Object.entries(value).map(([key, each]) => [...spelling(key), '":"', SPACE, ...spelling(each)]);
  return enclosed('"{"', members, '"}"');
}
