import type { Json, JsonObject } from "../core/json";
import { listOf, mapSchemas } from "./subschemas";
import { type Kind, kindsOf } from "./types";
import { SchemaDocument, strictPattern } from "./validation";

/** An agent's tools come from many authors, and one mistake must not fail them all. So a keyword that is broken is left out. */
export function withoutBrokenKeywords(schema: JsonObject): JsonObject {
  const references = JSON.stringify(schema).includes('"$ref"')
    ? new SchemaDocument(schema).brokenReferences
    : undefined;
  return mapSchemas(schema, (own) => {
    const kinds = kindsOf([own]);
    const broken: Record<string, unknown> = {
      $ref: references?.has(own.$ref),
      pattern: typeof own.pattern === "string" && !isPattern(own.pattern),
      type: kinds.length === 0,
      enum:
        kinds.length > 0 &&
        listOf(own.enum).length > 0 &&
        !listOf(own.enum).some((each) => kinds.includes(kindOf(each))),
    };
    return Object.fromEntries(Object.entries(own).filter(([keyword]) => broken[keyword] !== true));
  });
}

function isPattern(source: string): boolean {
  try {
    return Boolean(new RegExp(strictPattern(source), "u"));
  } catch {
    return false;
  }
}

function kindOf(value: Json): Kind {
  if (typeof value === "number") return Number.isInteger(value) ? "integer" : "fraction";
  return value === null ? "null" : Array.isArray(value) ? "array" : (typeof value as Kind);
}
