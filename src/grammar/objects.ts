import type { JsonObject } from "../core/json";
import type { SchemaCompiler } from "./compiler";
import { patternOfTexts } from "./negation";
import { literal, oneOfTexts, Rule, SPACE, type Term } from "./rules";
import { asSchema, entriesOf, isObject, listOf, numbersOf, type Subschema } from "./subschemas";

/** More optional properties than this may come in any order, since skipping ahead in a list means trying them all. */
const MOST_IN_ORDER = 32;
const COLON: Term[] = [SPACE, '":"', SPACE];

/** Properties come in the schema's order. Others come only if the schema describes them, lists none, or needs more. */
export function objectRule(parts: readonly JsonObject[], compiler: SchemaCompiler): Rule {
  const required = new Set(parts.flatMap((part) => listOf(part.required).map(String)));
  const names = [
    ...new Set([...parts.flatMap((part) => entriesOf(part.properties).map(([name]) => name)), ...required]),
  ];
  const least = Math.max(0, ...numbersOf(parts, "minProperties"));
  const most = Math.min(...numbersOf(parts, "maxProperties"));
  const valueUnder = valueRules(parts, names, compiler);
  const optional = names.filter((name) => !required.has(name));
  const unordered = optional.length > MOST_IN_ORDER && least <= required.size + 1 ? optional : [];
  const ordered = unordered.length > 0 ? names.filter((name) => required.has(name)) : names;
  const isOpen =
    least > names.length ||
    parts.every(({ properties }) => !properties || (isObject(properties) && isOnlyForbidding(properties))) ||
    parts.some((part) => part.additionalProperties || part.patternProperties || part.unevaluatedProperties);
  const more = new Rule([
    [oneOfTexts(unordered.map((name) => [JSON.stringify(name), [...COLON, valueUnder(name)]]))],
    ...(isOpen || compiler.reading === "literal" ? unlistedMembers(parts, names, compiler) : []),
  ]);

  // Past this, the number of members makes no difference.
  const counted = Number.isFinite(most) ? most + 1 : Math.max(1, least);
  const rules = new Map<string, Rule>();
  const from = (index: number, count: number): Rule =>
    compiler.later(rules, `${index} ${count}`, () => {
      if (count > most) return [];
      const name = ordered[index];
      const before = count > 0 ? ['","', SPACE] : [SPACE];
      const after = from(Math.min(index + 1, ordered.length), Math.min(count + 1, counted));
      if (name === undefined) return [[...before, more, after], ...(count >= least ? [[SPACE, '"}"']] : [])];
      const present = [...before, literal(JSON.stringify(name)), ...COLON, valueUnder(name), after];
      return required.has(name) ? [present] : [present, [from(index + 1, count)]];
    });
  return new Rule([['"{"', from(0, 0)]]);
}

function isOnlyForbidding(properties: JsonObject): boolean {
  const schemas = Object.values(properties);
  return schemas.length > 0 && schemas.every((schema) => schema === false);
}

function keySchemas(parts: readonly JsonObject[]): Subschema[] {
  return parts.flatMap(({ propertyNames }) => (propertyNames === undefined ? [] : [asSchema(propertyNames)]));
}

function patternsOf(parts: readonly JsonObject[]): string[] {
  return [...new Set(parts.flatMap((part) => entriesOf(part.patternProperties).map(([pattern]) => pattern)))];
}

/** What one part says of the value under a key, given the key's own schema there and the patterns that it matches. */
function valueSchemas(part: JsonObject, own: Subschema[], matches: (pattern: string) => boolean): Subschema[] {
  const found = [
    ...own,
    ...entriesOf(part.patternProperties).flatMap(([pattern, each]) => (matches(pattern) ? [each] : [])),
  ];
  return found.length > 0 ? found : [asSchema(part.additionalProperties)];
}

function valueRules(parts: readonly JsonObject[], names: string[], compiler: SchemaCompiler): (name: string) => Rule {
  const admitted = (schemas: Subschema[]): Set<string> => new Set(compiler.document.admitted(names, schemas));
  const allowed = admitted(keySchemas(parts));
  const matching = new Map(patternsOf(parts).map((pattern) => [pattern, admitted([{ pattern }])]));
  return (name) => {
    const schemas = parts.flatMap((part) => {
      const { properties } = part;
      const own = isObject(properties) && Object.hasOwn(properties, name) ? [asSchema(properties[name])] : [];
      return valueSchemas(part, own, (pattern) => matching.get(pattern)?.has(name) ?? false);
    });
    return compiler.ruleFor([allowed.has(name), ...schemas]);
  };
}

/** Members whose keys are not among `names`, and match one of the patterns or none. */
function unlistedMembers(parts: readonly JsonObject[], names: string[], compiler: SchemaCompiler): Term[][] {
  const patterns = patternsOf(parts);
  const unlike = (pattern: string): JsonObject => ({ type: "string", not: { pattern } });
  const isClosed = parts.some((part) => part.unevaluatedProperties === false);
  return [...patterns, ...(isClosed ? [] : [undefined])].flatMap((chosen) => {
    const value = parts.flatMap((part) => valueSchemas(part, [], (pattern) => pattern === chosen));
    if (value.includes(false)) return [];
    const key = [
      names.length > 0 ? unlike(patternOfTexts(names)) : { type: "string" },
      ...patterns.map((pattern) => (pattern === chosen ? { pattern } : unlike(pattern))),
      ...keySchemas(parts),
    ];
    return [[compiler.ruleFor(key), ...COLON, compiler.ruleFor(value)]];
  });
}
