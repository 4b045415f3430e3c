// Reduces the keywords that combine schemas to two things: parts that all hold, and choices of which one must.
import type { JsonObject } from "../core/json";
import type { Effort } from "./effort";
import { simpleNegation, waysToBreak, without } from "./negation";
import { asSchema, constantsOf, entriesOf, listOf, type Subschema } from "./subschemas";
import { type Kind, kindsOf } from "./types";
import type { SchemaDocument } from "./validation";

/**
 * How strictly a schema is read; each is tried if the one before leaves no value, or is too complex.
 * - `intended` allows only valid values, and of those only what the author plainly meant, such as no unlisted properties.
 * - `literal` allows every valid value, and a few others where a keyword cannot be negated.
 * - `loose` is like `intended`, but leaves all that needs a negation to validation.
 */
export const READINGS = ["intended", "literal", "loose"] as const;
export type Reading = (typeof READINGS)[number];

export type Choice = readonly Subschema[];

/** What tells the branches of a `oneOf` apart at a glance. */
interface Outline {
  branch: Subschema;
  kinds: Kind[];
  names: Set<string>;
  required: Set<string>;
  /** It allows no other names. */
  isClosed: boolean;
  /** The listed values, as JSON, of the whole (under `undefined`) and of each property. */
  constants: Map<string | undefined, Set<string>>;
}

export class Choices {
  /** The same schema must give the same objects, or a recursive one would never come back to a known rule. */
  readonly #known = new Map<JsonObject, Choice[]>();
  readonly #negations = new Map<Subschema, Choice>();

  constructor(
    private readonly document: SchemaDocument,
    private readonly effort: Effort,
    private readonly reading: Reading,
  ) {}

  /** The schemas, with all that their `$ref` and `allOf` bring in. Undefined if one of them is `false`. */
  partsOf(schemas: readonly Subschema[]): JsonObject[] | undefined {
    const found = new Set(schemas);
    for (const part of found) {
      this.effort.spend();
      if (typeof part === "boolean") continue;
      if (part.$ref !== undefined) found.add(this.document.targetOf(part));
      for (const each of listOf(part.allOf)) found.add(asSchema(each));
    }
    return found.has(false) ? undefined : [...found].filter((part) => typeof part === "object");
  }

  of(part: JsonObject): Choice[] {
    const choices = this.#known.get(part) ?? this.#find(part);
    this.#known.set(part, choices);
    return choices;
  }

  #find(part: JsonObject): Choice[] {
    const [anyOf, oneOf] = [part.anyOf, part.oneOf].map((list) =>
      Array.isArray(list) ? list.map(asSchema) : undefined,
    );
    if (this.reading === "loose") return [anyOf, oneOf].filter((choice) => choice !== undefined);
    const { not, if: condition, then = true, else: otherwise = true } = part;
    const dependents = [part.dependencies, part.dependentRequired, part.dependentSchemas].flatMap((each) =>
      Object.entries(each ?? {}),
    );
    const choices: (Choice | undefined | false)[] = [
      anyOf,
      oneOf && this.#exclusive(oneOf, part),
      not !== undefined && !simpleNegation(part) && this.#waysToBreak(asSchema(not)),
      condition !== undefined && [{ allOf: [condition, then] }, { allOf: [{ not: condition }, otherwise] }],
      ...dependents.map(([name, needs]) => [
        without(name),
        { required: [name], allOf: [Array.isArray(needs) ? { required: needs } : needs] },
      ]),
    ];
    return choices.filter((choice) => typeof choice === "object");
  }

  #waysToBreak(schema: Subschema): Choice {
    const ways = this.#negations.get(schema) ?? waysToBreak(schema, this.document, this.reading === "literal");
    this.#negations.set(schema, ways);
    return ways;
  }

  /** Each branch, with what keeps it from matching the others. */
  #exclusive(branches: Choice, parent: JsonObject): Choice {
    this.effort.spend(branches.length ** 2 * 3);
    const shared = this.#outlineOf(parent);
    const outlines = branches.map((branch) => this.#outlineOf(branch));
    return outlines.map((own) => {
      const rivals = outlines.filter((other) => other !== own && !areDisjoint(own, other, shared.required));
      const exclusions = rivals.map(({ branch, required, names, isClosed }) => {
        // Leaving out a property that only the rival has is enough, and far simpler than all ways to break it.
        const isForeign = (name: string): boolean =>
          own.names.size > 0 && !own.names.has(name) && !shared.names.has(name);
        const foreign = [...required].find(
          (name) => isForeign(name) && !own.required.has(name) && !shared.required.has(name),
        );
        if (foreign !== undefined && this.reading !== "literal") return { type: "object", ...without(foreign) };
        const unlisted = isClosed ? [...own.names].filter((name) => !names.has(name)) : [];
        if (unlisted.length === 0) return { not: branch };
        return { anyOf: [{ not: branch }, ...unlisted.map((name) => ({ type: "object", required: [name] }))] };
      });
      return { allOf: [own.branch, ...exclusions] };
    });
  }

  #outlineOf(branch: Subschema): Outline {
    const parts = this.partsOf([branch]);
    const properties = (parts ?? []).flatMap((part) => entriesOf(part.properties));
    const constants: Outline["constants"] = new Map();
    for (const [name, schema] of [[undefined, branch] as const, ...properties]) {
      const values = this.partsOf([schema])?.map(constantsOf).find(Boolean);
      // Equal objects may differ in their keys' order.
      if (values?.every((value) => value === null || typeof value !== "object"))
        constants.set(name, new Set(values.map((value) => JSON.stringify(value))));
    }
    return {
      branch,
      kinds: parts ? kindsOf(parts) : [],
      names: new Set(properties.map(([name]) => name)),
      required: new Set(parts?.flatMap((part) => listOf(part.required).map(String))),
      isClosed: (parts ?? []).some((part) => part.additionalProperties === false && !part.patternProperties),
      constants,
    };
  }
}

function areDisjoint(own: Outline, other: Outline, required: Set<string>): boolean {
  const common = own.kinds.filter((kind) => other.kinds.includes(kind));
  if (common.length === 0) return true;
  const shutsOut = (closed: Outline, rival: Outline): boolean =>
    closed.isClosed && [...rival.required].some((name) => !closed.names.has(name));
  if (common.join() === "object" && (shutsOut(own, other) || shutsOut(other, own))) return true;
  const isPresent = (name: string): boolean =>
    [own.required, other.required, required].some((names) => names.has(name));
  return [...own.constants].some(([name, values]) => {
    const theirs = other.constants.get(name);
    return theirs && (name === undefined || isPresent(name)) && ![...values].some((value) => theirs.has(value));
  });
}
