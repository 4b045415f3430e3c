import { KvchatError } from "./errors";
import {
  expectArray,
  expectBoolean,
  expectFunction,
  expectInteger,
  expectNumber,
  expectObject,
  expectOneOf,
  expectSignal,
  expectString,
} from "./expect";

/** Returns an option's value as it will be used, or throws an error that has its `name`. */
export type Check<Given, Read = Given> = (value: Given, name: string) => Read;

/** A set of options: each has one line, which gives its name, type, range, default and documentation. */
type Declaration = Record<string, Check<never, unknown>>;
type GivenTo<C> = C extends Check<infer Given, unknown> ? Given : never;
type OptionalNames<D> = { [Name in keyof D]: undefined extends GivenTo<D[Name]> ? Name : never }[keyof D];
type Given<D> = { -readonly [Name in keyof D]: GivenTo<D[Name]> };

/** What a caller may pass. Comments do not survive a spread from another file, so extend that file's type too. */
export type Options<D> = Omit<Given<D>, OptionalNames<D>> & Partial<Pick<Given<D>, OptionalNames<D>>>;
/** The same after `readOptions`, with the defaults filled in. */
export type Checked<D extends Declaration> = { [Name in keyof D]: ReturnType<D[Name]> };

/** Refuses unknown names, since a misspelt option would otherwise be ignored in silence. */
export function readOptions<D extends Declaration>(
  declared: D,
  given: Options<D>,
  what: string,
  path = "",
): Checked<D> {
  const unknown = Object.keys(expectObject(given, what)).find((name) => !Object.hasOwn(declared, name));
  if (unknown !== undefined) {
    const known = Object.keys(declared).join(", ");
    throw new KvchatError("INVALID_ARGUMENT", `Unknown option "${unknown}" in ${what}. Known: ${known}`);
  }
  const read: Record<string, unknown> = {};
  for (const [name, check] of Object.entries(declared)) {
    const value = check(given[name as never], path + name);
    if (value !== undefined) read[name] = value;
  }
  return read as Checked<D>;
}

export function optional<Given, Read>(check: Check<Given, Read>): Check<Given | undefined, Read | undefined>;
export function optional<Given, Read>(check: Check<Given, Read>, usual: NoInfer<Given>): Check<Given | undefined, Read>;
export function optional(check: Check<unknown>, usual?: unknown): Check<unknown> {
  return (value, name) => ((value ?? usual) === undefined ? undefined : check(value ?? usual, name));
}

type Expect<T, Limits extends unknown[]> = (value: unknown, name: string, ...limits: Limits) => T;

function within<T, Limits extends unknown[]>(expect: Expect<T, Limits>): (...limits: Limits) => Check<T> {
  return (...limits) =>
    (value, name) =>
      expect(value, name, ...limits);
}

export const is = {
  boolean: expectBoolean as Check<boolean>,
  signal: expectSignal as Check<AbortSignal>,
  string: within(expectString),
  number: within(expectNumber),
  integer: within(expectInteger),
  /** Up to the largest exact integer, as for bytes and milliseconds. */
  amount: (min: number): Check<number> => is.integer(min, Number.MAX_SAFE_INTEGER),
  callback: <T>(): Check<T> => expectFunction,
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

export const MAX_KEY_LENGTH = 256;

/** Unlike other options, it may not be null: a failed lookup of a user must not pass for "no owner". */
export const isOwner: Check<string | undefined> = (value, name) =>
  value === undefined ? undefined : expectString(value, name, MAX_KEY_LENGTH);
