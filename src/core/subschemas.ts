import type { Json, JsonObject } from "./json";

/** Keywords whose values are a schema or a list of them, and those that hold schemas by name. */
const HOLDS_SCHEMAS =
  /^((prefix|additional|unevaluated)?[iI]tems|(additional|unevaluated)Properties|propertyNames|contains|(all|any|one)Of|not|if|then|else)$/;
const HOLDS_NAMED = /^(properties|patternProperties|\$defs|definitions|dependentSchemas)$/;

/** A copy in which `change` has been applied to every schema, the innermost first. Values such as `const` are left alone. */
export function mapSchemas(schema: JsonObject, change: (schema: JsonObject) => JsonObject): JsonObject {
  const visit = (value: Json | undefined): Json | undefined =>
    Array.isArray(value) ? (value.map(visit) as Json[]) : isObject(value) ? mapSchemas(value, change) : value;
  const inside = (keyword: string, value: Json | undefined): Json | undefined => {
    if (HOLDS_NAMED.test(keyword) && isObject(value)) return mapValues(value, (_name, each) => visit(each));
    return HOLDS_SCHEMAS.test(keyword) ? visit(value) : value;
  };
  return change(mapValues(schema, inside));
}

export function mapValues(
  object: JsonObject,
  change: (key: string, value: Json | undefined) => Json | undefined,
): JsonObject {
  return Object.fromEntries(Object.entries(object).map(([key, value]) => [key, change(key, value)]));
}

export function isObject(value: Json | undefined): value is JsonObject {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

const RANGES = [
  { type: "string", low: "minLength", high: "maxLength" },
  { type: "array", low: "minItems", high: "maxItems" },
  { type: "object", low: "minProperties", high: "maxProperties" },
  ...["integer", "number"].flatMap((type) =>
    ["minimum", "exclusiveMinimum"].flatMap((low) =>
      ["maximum", "exclusiveMaximum"].map((high) => ({ type, low, high })),
    ),
  ),
];

/** The pairs of a schema's own bounds that leave no value of a type between them. */
export function emptyRanges(schema: JsonObject): typeof RANGES {
  return RANGES.filter(({ type, low, high }) => {
    const [from, to] = [schema[low], schema[high]];
    if (typeof from !== "number" || typeof to !== "number") return false;
    const [skipsFrom, skipsTo] = [low, high].map((keyword) => keyword.startsWith("exclusive"));
    if (type !== "integer") return from > to || (from === to && (skipsFrom || skipsTo));
    return (skipsFrom ? Math.floor(from) + 1 : Math.ceil(from)) > (skipsTo ? Math.ceil(to) - 1 : Math.floor(to));
  });
}
