import type { Json, JsonObject } from "../core/json";
import { isObject, listOf } from "./subschemas";

/** Why no value can satisfy the schema, if its bounds, lists and required parts make that plain. */
export function whyUnsatisfiable(schema: Json | undefined, place = "#"): string | undefined {
  if (!isObject(schema)) return schema === false ? `${place} is false` : undefined;
  const { type, properties, required, items, minItems } = schema;
  const crossed = emptyRanges(schema).find((range) => range.type === type);
  if (crossed) return `at ${place}, nothing lies between ${crossed.low} and ${crossed.high}`;
  for (const keyword of ["enum", "anyOf", "oneOf"]) {
    const isLost = (choice: Json): boolean => keyword !== "enum" && whyUnsatisfiable(choice) !== undefined;
    if (Array.isArray(schema[keyword]) && listOf(schema[keyword]).every(isLost))
      return `at ${place}, ${keyword} leaves no choice`;
  }
  const names = type === "object" && isObject(properties) ? listOf(required).map(String) : [];
  const needed = [
    ...listOf(schema.allOf).map((part) => [part, place] as const),
    ...names.map((name) => [(properties as JsonObject)[name], `${place}/${name}`] as const),
    ...(type === "array" && Number(minItems) > 0 && !schema.prefixItems ? [[items, `${place}/0`] as const] : []),
  ];
  return needed.map(([part, at]) => whyUnsatisfiable(part, at)).find(Boolean);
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
function emptyRanges(schema: JsonObject): typeof RANGES {
  return RANGES.filter(({ type, low, high }) => {
    const [from, to] = [schema[low], schema[high]];
    if (typeof from !== "number" || typeof to !== "number") return false;
    const [skipsFrom, skipsTo] = [low, high].map((keyword) => keyword.startsWith("exclusive"));
    if (type !== "integer") return from > to || (from === to && (skipsFrom || skipsTo));
    return (skipsFrom ? Math.floor(from) + 1 : Math.ceil(from)) > (skipsTo ? Math.ceil(to) - 1 : Math.floor(to));
  });
}
