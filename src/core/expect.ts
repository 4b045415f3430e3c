import { inspect } from "node:util";
import { KvchatError } from "./errors";

export function invalid(expected: string, name: string, received: unknown): KvchatError {
  const shown = inspect(received, { depth: 0, maxStringLength: 60, maxArrayLength: 4, breakLength: Infinity });
  return new KvchatError("INVALID_ARGUMENT", `Expected ${expected} for ${name} but received ${shown}`);
}

export function expectNumber(value: unknown, name: string, min: number, max: number): number {
  if (typeof value === "number" && value >= min && value <= max) return value;
  throw invalid(`a number from ${min} to ${max}`, name, value);
}

export function expectInteger(value: unknown, name: string, min: number, max: number = 2 ** 31 - 1): number {
  if (typeof value === "number" && Number.isInteger(value) && value >= min && value <= max) return value;
  throw invalid(`an integer from ${min} to ${max}`, name, value);
}

export function expectString(value: unknown, name: string, maxLength: number = Infinity): string {
  if (typeof value !== "string") throw invalid("a string", name, value);
  if (value.length > maxLength) throw invalid(`at most ${maxLength} characters`, name, value.length);
  return value;
}

export function expectBoolean(value: unknown, name: string): boolean {
  if (typeof value === "boolean") return value;
  throw invalid("true or false", name, value);
}

export function expectFunction<T>(value: T, name: string): T {
  if (typeof value === "function") return value;
  throw invalid("a function", name, value);
}

export function expectOneOf<const T extends string>(value: unknown, name: string, choices: readonly T[]): T {
  if (choices.includes(value as T)) return value as T;
  throw invalid(choices.map((choice) => `"${choice}"`).join(" or "), name, value);
}

export function expectArray<T>(value: readonly T[], name: string, maxLength: number = Infinity): readonly T[] {
  if (!Array.isArray(value)) throw invalid("an array", name, value);
  if (value.length > maxLength) throw invalid(`at most ${maxLength} items`, name, value.length);
  return value;
}

export function expectSignal(value: unknown, name: string): AbortSignal {
  if (value instanceof AbortSignal) return value;
  throw invalid("an AbortSignal", name, value);
}

export function expectObject<T>(value: T, name: string): T {
  if (typeof value === "object" && value !== null && !Array.isArray(value)) return value;
  throw invalid("an object", name, value);
}
