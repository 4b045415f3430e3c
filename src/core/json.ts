import { invalid } from "./checks";
import { KvchatError } from "./errors";

export type Json = null | boolean | number | string | readonly Json[] | JsonObject;
export type JsonObject = { [key: string]: Json | undefined };

export const MAX_DEPTH = 100;

/** A frozen deep copy. Refuses what JSON would change in silence: dates, maps, NaN, cycles. */
export function frozenJson<T extends Json>(value: T, name: string, depth: number = 0): T {
  if (value === null || typeof value === "string" || typeof value === "boolean" || Number.isFinite(value)) return value;
  if (depth > MAX_DEPTH) throw invalid(`JSON nested at most ${MAX_DEPTH} deep, without cycles,`, name, value);
  const copy = (item: Json | undefined): Json => frozenJson(item as Json, name, depth + 1);
  if (Array.isArray(value)) return Object.freeze(Array.from(value, copy)) as T;
  const prototype = typeof value === "object" && Object.getPrototypeOf(value);
  if (prototype === false || (prototype !== null && Object.getPrototypeOf(prototype) !== null))
    throw invalid("only JSON values", name, value);
  const object: JsonObject = { ...(value as JsonObject) };
  for (const key of Object.keys(object)) {
    if (object[key] === undefined) delete object[key];
    else object[key] = copy(object[key]);
  }
  return Object.freeze(object) as T;
}

/** Whether a parsed value is nested at most `depth` deep, with at most `keys` keys in any one object. */
export function isWithin(value: unknown, depth: number, keys: number = Infinity): boolean {
  if (typeof value !== "object" || value === null) return true;
  const isList = Array.isArray(value);
  const items = isList ? value : Object.values(value);
  return depth > 0 && (isList || items.length <= keys) && items.every((item) => isWithin(item, depth - 1, keys));
}

/** Also takes a byte order mark, as Windows editors write. */
export function parseJson<T>(text: string, name: string): T {
  try {
    return JSON.parse(text.trim());
  } catch (cause) {
    throw new KvchatError("INVALID_ARGUMENT", `${name} is not JSON: ${(cause as Error).message}`, { cause });
  }
}

/** Templates let a model put its JSON in a code block. */
export function withoutOpeningFence(text: string): string {
  return text.replace(/^\s*```(json)?\s*/, "");
}
