import { type Context, createContext, Script } from "node:vm";
import { hasCode } from "../../core/errors";
import type { Json, JsonObject } from "../../core/json";
import { emptyRanges, isObject, mapSchemas } from "../../core/subschemas";

/** A pattern can take exponential time, and in a server it is a stranger's. */
const TIME_LIMIT_MS = 250;
let timed: { script: Script; context: Context } | undefined;

/** Throws an error that names the place and the keyword. */
export function validateJson(schema: JsonObject, value: unknown): void {
  const { Validator }: typeof import("@cfworker/json-schema") = require("@cfworker/json-schema");
  const validator = new Validator(mapSchemas(structuredClone(schema), withUnicodePatterns), "2019-09");
  const { errors } = withinTimeLimit(() => validator.validate(value));
  // Each error is followed by its causes. Those of a choice are only about one of its branches.
  const error = errors.find(({ keyword }) => /^(any|one)Of$/.test(keyword)) ?? errors.at(-1);
  if (error) throw new Error(`${error.instanceLocation} breaks ${error.keyword}: ${error.error}`);
}

/** Why no value can satisfy the schema, if its bounds, lists and required parts make that plain. */
export function whyUnsatisfiable(schema: Json | undefined, place = "#"): string | undefined {
  if (!isObject(schema)) return schema === false ? `${place} is false` : undefined;
  const listOf = (value: Json | undefined): readonly Json[] => (Array.isArray(value) ? value : []);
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

function withinTimeLimit<T>(work: () => T): T {
  timed ??= { script: new Script("work()"), context: createContext() };
  try {
    return timed.script.runInContext(Object.assign(timed.context, { work }), { timeout: TIME_LIMIT_MS });
  } catch (error) {
    if (!hasCode(error, "ERR_SCRIPT_EXECUTION_TIMEOUT")) throw error;
    throw new Error(`Checking took over ${TIME_LIMIT_MS} ms, as a pattern that backtracks does`);
  } finally {
    timed.context.work = undefined;
  }
}

/** The validator uses the `u` flag, which refuses much that other languages and plain JavaScript allow. */
function withUnicodePatterns(schema: JsonObject): JsonObject {
  const { pattern, patternProperties } = schema;
  const renamed =
    isObject(patternProperties) && Object.entries(patternProperties).map(([key, each]) => [strictPattern(key), each]);
  return {
    ...schema,
    ...(typeof pattern === "string" && { pattern: strictPattern(pattern) }),
    ...(renamed && { patternProperties: Object.fromEntries(renamed) }),
  };
}

function strictPattern(pattern: string): string {
  const literal = (character: string): string => `\\u{${character.codePointAt(0)?.toString(16)}}`;
  const inClass = (set: string): string =>
    set.replace(/(\\[dws])-|-(?=\\[dws])|\\([^\p{L}\p{N}])|\\./giu, (whole, before, escaped) => {
      if (escaped) return literal(escaped);
      return before ? `${before}\\-` : whole === "-" ? "\\-" : whole;
    });
  const pieces = /\[(?:\\.|[^\]\\])*\]|\\[pPu]\{[^}]*\}|\\.|\{\d+(?:,\d*)?\}|\(\?P<|[\]{}]/gsu;
  const fixed: Record<string, string> = { "\\A": "^", "\\Z": "$", "\\z": "$", "(?P<": "(?<" };
  return pattern.replace(pieces, (piece) => {
    if (piece.startsWith("[")) return inClass(piece);
    const lone = /^\\([^\p{L}\p{N}])$|^([\]{}])$/u.exec(piece);
    return lone ? literal(lone[1] ?? lone[2] ?? "") : (fixed[piece] ?? piece);
  });
}
