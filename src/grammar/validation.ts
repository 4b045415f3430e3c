import { type Context, createContext, Script } from "node:vm";
import type { Schema } from "@cfworker/json-schema";
import { hasCode, KvchatError } from "../core/errors";
import type { Json, JsonObject } from "../core/json";
import { isObject, mapSchemas, type Subschema } from "./subschemas";

/** A pattern can take exponential time, and in a server it is a stranger's. */
const TIME_LIMIT_MS = 250;
/** With no draft named, the validator knows the keywords of all of them. */
const DRAFT = undefined;
let timed: { script: Script; context: Context } | undefined;

/** A whole schema, with its references resolved. */
export class SchemaDocument {
  readonly root: JsonObject;
  readonly #library: typeof import("@cfworker/json-schema") = require("@cfworker/json-schema");
  readonly #byAddress: Record<string, Schema | boolean>;

  constructor(schema: JsonObject) {
    const ids = new Set<Json>();
    this.root = mapSchemas(structuredClone(schema), ({ $id, ...own }) => ({
      // Some libraries write a named schema out in full each time that it is used.
      ...($id !== undefined && !ids.has($id) && ids.add($id) && { $id }),
      ...withUnicodePatterns(withNumericBounds(withNullType(own))),
    }));
    this.#byAddress = this.#library.dereference(this.root);
  }

  /** What the schema's `$ref` names. */
  targetOf(schema: JsonObject): Subschema {
    const target = this.#byAddress[(schema as Schema).__absolute_ref__ ?? ""];
    if (target !== undefined) return target as Subschema;
    throw new KvchatError("INVALID_ARGUMENT", `The schema's $ref ${JSON.stringify(schema.$ref)} names no part of it`);
  }

  /** The `$ref`s that name nothing. */
  get brokenReferences(): Set<Json | undefined> {
    const isBroken = ({ __absolute_ref__: address }: Schema): boolean => !!address && !(address in this.#byAddress);
    const schemas = Object.values(this.#byAddress).filter((each) => typeof each === "object");
    return new Set(schemas.filter(isBroken).map(({ $ref }) => $ref));
  }

  /** Throws an error that names the place and the keyword. */
  validate(value: unknown): void {
    const { errors } = withinTimeLimit(() => this.#library.validate(value, this.root, DRAFT, this.#byAddress));
    // Each error is followed by its causes. Those of a choice are only about one of its branches.
    const error = errors.find(({ keyword }) => /^(any|one)Of$/.test(keyword)) ?? errors.at(-1);
    if (error) throw new Error(`${error.instanceLocation} breaks ${error.keyword}: ${error.error}`);
  }

  /** Those of `values` that satisfy all of `parts`. */
  admitted<Value extends Json>(values: readonly Value[], parts: readonly Subschema[]): readonly Value[] {
    if (parts.length === 0 || values.length === 0) return values;
    const schema = { allOf: parts } as Schema;
    const isValid = (value: Value): boolean => this.#library.validate(value, schema, DRAFT, this.#byAddress).valid;
    return withinTimeLimit(() => values.filter(isValid));
  }
}

/** OpenAPI 3.0 writes `nullable: true` beside `type`. */
function withNullType(schema: JsonObject): JsonObject {
  const { nullable, type } = schema;
  return nullable === true && type !== undefined ? { ...schema, type: [type, "null"].flat() } : schema;
}

/** Draft 4 and OpenAPI 3.0 write `exclusiveMinimum: true` beside `minimum`. */
function withNumericBounds(schema: JsonObject): JsonObject {
  const { exclusiveMinimum: low, exclusiveMaximum: high, ...rest } = schema;
  const asNumber = (given: Json | undefined, bound: Json | undefined): Json | undefined =>
    given === true ? bound : given === false ? undefined : given;
  const bounds = { exclusiveMinimum: asNumber(low, rest.minimum), exclusiveMaximum: asNumber(high, rest.maximum) };
  return { ...rest, ...Object.fromEntries(Object.entries(bounds).filter(([, bound]) => bound !== undefined)) };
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

export function strictPattern(pattern: string): string {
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
