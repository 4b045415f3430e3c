import type { Json, JsonObject } from "../core/json";
import { patternOfFormat } from "./formats";
import { asSchema, constantsOf, entriesOf, isObject, listOf, type Subschema } from "./subschemas";
import { KINDS, type Kind, kindsOf } from "./types";
import type { SchemaDocument } from "./validation";

/** For each bound: its type, the keyword that says the opposite, and the step from one limit to the other. */
const OPPOSITES: Record<string, [type: string, keyword: string, step: number]> = {
  minimum: ["number", "exclusiveMaximum", 0],
  maximum: ["number", "exclusiveMinimum", 0],
  exclusiveMinimum: ["number", "maximum", 0],
  exclusiveMaximum: ["number", "minimum", 0],
  minLength: ["string", "maxLength", -1],
  maxLength: ["string", "minLength", 1],
  minItems: ["array", "maxItems", -1],
  maxItems: ["array", "minItems", 1],
  minProperties: ["object", "maxProperties", -1],
  maxProperties: ["object", "minProperties", 1],
};

/** A `oneOf` also fails where two branches hold. In a long one, they are most likely disjoint. */
const MOST_PAIRED = 8;

/** Keywords that can be broken in ways that are not listed here. */
const PARTLY_NEGATED = /^(format|(i|\w+I)tems|\w+Properties|propertyNames|contains|dependen\w+)$/;

/** Each of the results rules out `schema`. Some ways are missed, unless `mustCover` makes `true` stand for them. */
export function waysToBreak(schema: Subschema, document: SchemaDocument, mustCover: boolean): Subschema[] {
  if (typeof schema === "boolean") return [!schema];
  const { $ref, allOf, anyOf, oneOf, not, required, properties, items, prefixItems, pattern, multipleOf } = schema;
  const { if: condition, then = true, else: otherwise = true } = schema;
  const kinds = kindsOf([schema]);
  const format = patternOfFormat(String(schema.format));
  const branches = listOf(oneOf);
  const constants = constantsOf(schema);
  const positional = listOf(prefixItems ?? (Array.isArray(items) ? items : items === undefined ? [] : [items]));
  const isPartial = (keyword: string): boolean => PARTLY_NEGATED.test(keyword) && !(keyword in OPPOSITES);
  const hasCompounds = constants?.some((value) => value !== null && typeof value === "object");
  if (mustCover && (Object.keys(schema).some(isPartial) || hasCompounds || branches.length > MOST_PAIRED))
    return [true];
  return [
    ...KINDS.filter((kind) => !kinds.includes(kind)).map(ofKind),
    ...(constants ? otherThan(constants) : []),
    ...Object.entries(OPPOSITES).flatMap(([keyword, [type, opposite, step]]) => {
      const bound = schema[keyword];
      return typeof bound === "number" ? [{ type, [opposite]: bound + step }] : [];
    }),
    ...(pattern === undefined ? [] : [{ type: "string", not: { pattern } }]),
    ...(format === undefined ? [] : [{ type: "string", not: { pattern: format } }]),
    ...(multipleOf === undefined ? [] : [{ type: "number", not: { multipleOf } }]),
    ...listOf(required).map((name) => ({ type: "object", ...without(String(name)) })),
    ...entriesOf(properties).map(([name, not]) => ({
      type: "object",
      required: [name],
      properties: { [name]: { not } },
    })),
    ...positional.map((not, at) => {
      return { type: "array", minItems: at + 1, prefixItems: [...Array(at).fill(true), { not }], items: true };
    }),
    ...($ref === undefined ? [] : [{ not: document.targetOf(schema) }]),
    ...listOf(allOf).map((not) => ({ not })),
    ...[anyOf, oneOf].flatMap((all) => (all === undefined ? [] : [{ allOf: listOf(all).map((not) => ({ not })) }])),
    ...(branches.length > MOST_PAIRED ? [] : branches).flatMap((one, at) =>
      branches.slice(0, at).map((other) => ({ allOf: [other, one] })),
    ),
    ...(condition === undefined
      ? []
      : [{ allOf: [condition, { not: then }] }, { allOf: [{ not: condition }, { not: otherwise }] }]),
    ...(not === undefined ? [] : [asSchema(not)]),
  ];
}

export function without(name: string): JsonObject {
  return { properties: { [name]: false } };
}

/** What a string must not match, or a number not be a multiple of. The rules for those types enforce these themselves. */
export function simpleNegation({ type, not }: JsonObject): JsonObject | undefined {
  const keyword = type === "string" ? "pattern" : type === "number" ? "multipleOf" : undefined;
  return isObject(not) && Object.keys(not).join() === keyword ? not : undefined;
}

export function patternOfTexts(texts: readonly string[]): string {
  return `^(?:${texts.map((text) => text.replace(/[$()*+.?[\\\]^{|}]/g, "\\$&")).join("|")})$`;
}

function ofKind(kind: Kind): JsonObject {
  return kind === "fraction" ? { type: "number", not: { multipleOf: 1 } } : { type: kind };
}

function otherThan(values: readonly Json[]): JsonObject[] {
  const numbers = values.filter((value) => typeof value === "number").sort((a, b) => a - b);
  const texts = values.filter((value) => typeof value === "string");
  const gaps = [undefined, ...numbers].map((exclusiveMinimum, at) => ({
    exclusiveMinimum,
    exclusiveMaximum: numbers[at],
  }));
  return [
    { type: "string", ...(texts.length > 0 && { not: { pattern: patternOfTexts(texts) } }) },
    ...gaps.map((gap) => ({ type: "number", ...gap })),
    { enum: [true, false, null].filter((value) => !values.includes(value)) },
    ...(values.some(isObject) ? [] : [{ type: "object" }]),
    ...(values.some(Array.isArray) ? [] : [{ type: "array" }]),
  ];
}
