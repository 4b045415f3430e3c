import { invalid } from "./checks";
import { KvchatError } from "./errors";

export type Json = null | boolean | number | string | readonly Json[] | JsonObject;
export type JsonObject = { [key: string]: Json | undefined };

const MAX_DEPTH = 100;

/** A frozen deep copy. Refuses what JSON would change in silence: dates, maps, NaN, cycles. */
export function frozenJson<T extends Json>(value: T, name: string, depth: number = 0): T {
  if (value === null || typeof value === "string" || typeof value === "boolean" || Number.isFinite(value)) return value;
  if (depth > MAX_DEPTH) throw invalid(`JSON nested at most ${MAX_DEPTH} deep, without cycles,`, name, value);
  const copy = (item: Json | undefined): Json => frozenJson(item as Json, name, depth + 1);
  if (Array.isArray(value)) return Object.freeze(Array.from(value, copy)) as T;
  const prototype = typeof value === "object" && Object.getPrototypeOf(value);
  if (prototype === false || (prototype !== null && Object.getPrototypeOf(prototype) !== null))
    throw invalid("only JSON values", name, value);
  const entries = Object.entries(value).filter(([, item]) => item !== undefined);
  return Object.freeze(Object.fromEntries(entries.map(([key, item]) => [key, copy(item)]))) as T;
}

/** Also takes a byte order mark, as Windows editors write. */
export function parseJson<T>(text: string, name: string): T {
  try {
    return JSON.parse(text.trim());
  } catch (cause) {
    throw new KvchatError("INVALID_ARGUMENT", `${name} is not JSON: ${(cause as Error).message}`, { cause });
  }
}
