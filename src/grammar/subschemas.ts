import type { Json, JsonObject } from "../core/json";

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

/** A schema may be `true`, which allows anything, or `false`. */
export type Subschema = JsonObject | boolean;

export function listOf(value: Json | undefined): readonly Json[] {
  return Array.isArray(value) ? value : [];
}

/** What is not a schema allows anything. */
export function asSchema(value: Json | undefined): Subschema {
  return isObject(value) ? value : value !== false;
}

export function entriesOf(value: Json | undefined): [string, Subschema][] {
  return isObject(value) ? Object.entries(value).map(([name, each]) => [name, asSchema(each)]) : [];
}

/** The values that `parts` give for a keyword that takes a number. */
export function numbersOf(parts: readonly JsonObject[], keyword: string): number[] {
  return parts.map((part) => part[keyword]).filter((value) => typeof value === "number");
}

/** The values of `const` or `enum`, if the schema has either. */
export function constantsOf(schema: JsonObject): readonly Json[] | undefined {
  return schema.const !== undefined ? [schema.const] : Array.isArray(schema.enum) ? schema.enum : undefined;
}
