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

export function expectObject<T>(value: T, name: string): T {
  if (typeof value === "object" && value !== null && !Array.isArray(value)) return value;
  throw invalid("an object", name, value);
}

/** Returns an option's value as it will be used, or throws an error that has its `name`. */
export type Check<Given, Read = Given> = (value: Given, name: string) => Read;

/** A set of options: each has one line, which gives its name, type, range, default and documentation. */
type Declaration = Record<string, Check<never, unknown>>;
type GivenTo<C> = C extends Check<infer Given, unknown> ? Given : never;
type OptionalNames<D> = { [Name in keyof D]: undefined extends GivenTo<D[Name]> ? Name : never }[keyof D];
type Given<D> = { -readonly [Name in keyof D]: GivenTo<D[Name]> };

/** What a caller may pass. Editors lose the comments of options spread in from another file; see `EngineOptions`. */
export type Options<D> = Omit<Given<D>, OptionalNames<D>> & Partial<Pick<Given<D>, OptionalNames<D>>>;
/** The same after `readOptions`, with the defaults filled in. */
export type Checked<D extends Declaration> = { [Name in keyof D]: ReturnType<D[Name]> };

/** Refuses unknown names, since a misspelt option would otherwise be ignored in silence. */
export function readOptions<D extends Declaration>(declared: D, given: Options<D>, of: string, path = ""): Checked<D> {
  const unknown = Object.keys(expectObject(given, of)).find((name) => !Object.hasOwn(declared, name));
  if (unknown !== undefined) {
    const known = Object.keys(declared).join(", ");
    throw new KvchatError("INVALID_ARGUMENT", `Unknown option "${unknown}" in ${of}. Known: ${known}`);
  }
  const read: Record<string, unknown> = {};
  for (const name in declared) {
    const value = declared[name]?.(given[name as never], path + name);
    if (value !== undefined) read[name] = value;
  }
  return read as Checked<D>;
}

export function optional<Given, Read>(check: Check<Given, Read>): Check<Given | undefined, Read | undefined>;
export function optional<Given, Read>(check: Check<Given, Read>, usual: NoInfer<Given>): Check<Given | undefined, Read>;
export function optional(check: Check<unknown>, usual?: unknown): Check<unknown> {
  return (value, name) => ((value ?? usual) === undefined ? undefined : check(value ?? usual, name));
}

/** Like `optional`, for an option whose absence is too weighty to be said with null. */
export function neverNull<T>(check: Check<T>): Check<T | undefined> {
  return (value, name) => (value === undefined ? value : check(value, name));
}

type Expect<T, Limits extends unknown[]> = (value: unknown, name: string, ...limits: Limits) => T;

function within<T, Limits extends unknown[]>(expect: Expect<T, Limits>): (...limits: Limits) => Check<T> {
  return (...limits) =>
    (value, name) =>
      expect(value, name, ...limits);
}

export const is = {
  boolean: expectBoolean as Check<boolean>,
  string: within(expectString),
  number: within(expectNumber),
  integer: within(expectInteger),
  /** Up to the largest exact integer, as for bytes and milliseconds. */
  amount: (min: number): Check<number> => is.integer(min, Number.MAX_SAFE_INTEGER),
  callback: <T>(): Check<T> => expectFunction,
  signal(value: AbortSignal, name: string): AbortSignal {
    if (value instanceof AbortSignal) return value;
    throw invalid("an AbortSignal", name, value);
  },
  oneOf<const T extends string>(choices: readonly T[]): Check<T> {
    return (value, name) => expectOneOf(value, name, choices);
  },
  /** An object of the caller's, such as a store, which is known by one of its methods. */
  having<T>(method: keyof T & string): Check<T> {
    return (value, name) => expectFunction(value?.[method] as object, `${name}.${method}`) && value;
  },
  list<Given, Read>(item: Check<Given, Read>, maxLength?: number): Check<readonly Given[], Read[]> {
    return (value, name) => Array.from(expectArray(value, name, maxLength), (each) => item(each, `an item of ${name}`));
  },
  options<D extends Declaration>(declared: D): Check<Options<D>, Checked<D>> {
    return (value, name) => readOptions(declared, value, name, `${name}.`);
  },
};

/** Milliseconds since 1970, as far as a Date goes. */
export const isTime = is.number(0, 8.64e15);
/** A message or a prompt: up to four times the text of a million-token window. */
export const MAX_TEXT_LENGTH = 2 ** 24;
export const isText = is.string(MAX_TEXT_LENGTH);
/** An id or an owner. */
export const isKey = is.string(256);
/** A failed lookup of a user must not pass for "no owner". */
export const isOwner = neverNull(isKey);
