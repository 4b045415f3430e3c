import type { JsonObject } from "../core/json";
import { attempt, type Effort } from "./effort";
import { simpleNegation } from "./negation";
import { Rule, type Term } from "./rules";
import { numbersOf } from "./subschemas";

type Bound = { value: number; isExclusive: boolean };

export interface NumberLimits {
  isInteger: boolean;
  lows: Bound[];
  highs: Bound[];
  divisors: { value: number; divides: boolean }[];
}

const MOST_STEPS = 60_000;
const DECIMALS = 15;
const WHOLE = '("0" | [1-9] [0-9]{0,19})';
const FRACTION = '("." [0-9]{1,20})?';
const EXPONENT = "[eE] [-+]? [0-9]{1,2}";

export function readNumberLimits(parts: readonly JsonObject[], isInteger: boolean): NumberLimits {
  const bounds = (inclusive: string, exclusive: string): Bound[] => [
    // A 64-bit bound was rounded when it was read, perhaps outwards.
    ...numbersOf(parts, inclusive).map((value) => ({ value, isExclusive: Math.abs(value) > Number.MAX_SAFE_INTEGER })),
    ...numbersOf(parts, exclusive).map((value) => ({ value, isExclusive: true })),
  ];
  const divisors = (from: readonly JsonObject[], divides: boolean): NumberLimits["divisors"] =>
    numbersOf(from, "multipleOf").flatMap((value) => (value > 0 ? [{ value, divides }] : []));
  return {
    isInteger,
    lows: bounds("minimum", "exclusiveMinimum"),
    highs: bounds("maximum", "exclusiveMaximum"),
    divisors: [
      ...divisors(parts, true),
      ...divisors(
        parts.map((part) => simpleNegation(part) ?? {}),
        false,
      ),
    ],
  };
}

/** A divisor with too many remainders is left to validation. */
export async function numberRule(limits: NumberLimits, effort: Effort): Promise<Rule> {
  const { isInteger, lows, highs, divisors } = limits;
  if (lows.length + highs.length + divisors.length === 0)
    return new Rule([['"-"?', WHOLE, ...(isInteger ? [] : [FRACTION, `(${EXPONENT})?`])]]);
  const exact = await attempt(() => boundedNumber(limits, effort.part(MOST_STEPS)));
  return exact ?? boundedNumber({ ...limits, divisors: [] }, effort);
}

/** Works in whole units of the last decimal place, so that all arithmetic is exact. */
function boundedNumber({ isInteger, lows, highs, divisors }: NumberLimits, effort: Effort): Rule {
  const placesOf = (list: { value: number }[]): number[] => list.map(({ value }) => -decimalOf(value).exponent);
  const needed = divisors.filter(({ divides }) => divides);
  // A double cannot tell whether a number with very many digits is a multiple.
  const free = divisors.length > 0 ? 2 + Math.max(0, ...placesOf(divisors)) : DECIMALS;
  const wanted =
    needed.length > 0 ? placesOf(needed) : [free, ...placesOf([...lows, ...highs]).map((places) => places + 1)];
  const places = isInteger ? 0 : Math.max(0, ...wanted);
  const unit = 10n ** BigInt(places);

  const lowest = (bounds: Bound[], sign: number): bigint[] =>
    bounds.map(({ value, isExclusive }) => firstUnitFrom(sign * value, isExclusive, places));
  const [above, below] = [lowest(lows, 1), lowest(highs, -1)];
  const usual = divisors.length > 0 ? 10n ** 15n : 10n ** (isInteger ? 20n : 32n) * unit;
  const largest = greatest([usual, ...[...above, ...below].map((nearest) => nearest * 10n)]) - 1n;
  const [low, high] = [greatest([-largest, ...above]), -greatest([-largest, ...below])];

  const moduli = divisors.map(({ value, divides }) => {
    const { digits, exponent } = decimalOf(value);
    const scale = 10n ** BigInt(Math.abs(exponent + places));
    return { divides, modulus: exponent + places >= 0 ? digits * scale : digits / gcd(digits, scale) };
  });
  const speller = new Speller(places, moduli, effort);
  const mayBeAnySize = (near: Bound[], far: Bound[], sign: number): boolean =>
    !isInteger && divisors.length + far.length === 0 && near.every(({ value }) => sign * value <= 0);
  const scientific = ["[1-9]", FRACTION, EXPONENT];
  return new Rule([
    [speller.between(greatest([0n, low]), high)],
    ['"-"', speller.between(greatest([1n, -high]), -low)],
    ...(mayBeAnySize(lows, highs, 1) ? [scientific] : []),
    ...(mayBeAnySize(highs, lows, -1) ? [['"-"', ...scientific]] : []),
  ]);
}

/** The remainder of a number that no further digits can make a multiple. */
const NEVER = -1n;

/** Spells out the numbers in a range, a digit at a time. */
class Speller {
  readonly #known = new Map<string, Rule>();

  constructor(
    private readonly places: number,
    private readonly moduli: readonly { modulus: bigint; divides: boolean }[],
    private readonly effort: Effort,
  ) {}

  between(low: bigint, high: bigint): Rule {
    const alternatives: Term[][] = [];
    for (let length = this.places + 1, from = 0n; from <= high; from = 10n ** BigInt(length++)) {
      alternatives.push([
        this.#rest(
          length,
          greatest([low, from]),
          high,
          this.moduli.map(() => 0n),
        ),
      ]);
    }
    return new Rule(alternatives);
  }

  /** The last `length` digits, whose value must lie from `low` to `high`. */
  #rest(length: number, from: bigint, to: bigint, remainders: readonly bigint[]): Rule {
    const size = 10n ** BigInt(length);
    const [low, high] = [greatest([from, 0n]), to < size ? to : size - 1n];
    const isLost = this.moduli.some(({ divides }, index) => divides && remainders[index] === NEVER);
    const key = low > high || isLost ? "" : `${length} ${low} ${high} ${remainders}`;
    const known = this.#known.get(key);
    if (known) return known;
    this.effort.spend(20);

    const digitsBefore = new Map<Rule, string>();
    for (let digit = 0n; key && length > 0 && digit < 10n; digit++) {
      const worth = (digit * size) / 10n;
      const next = this.moduli.map(({ modulus }, index) => {
        const before = remainders[index] ?? NEVER;
        const remainder = (before + worth) % modulus;
        return before === NEVER || (modulus - remainder) % modulus >= size / 10n ? NEVER : remainder;
      });
      const rest = this.#rest(length - 1, low - worth, high - worth, next);
      digitsBefore.set(rest, `${digitsBefore.get(rest) ?? ""}${digit}`);
    }
    const mayEnd = low === 0n && this.moduli.every(({ divides }, index) => divides === (remainders[index] === 0n));
    const point = length === this.places ? ['"."'] : [];
    const rule = new Rule([
      ...(key && mayEnd && length <= this.places ? [[]] : []),
      ...Array.from(digitsBefore, ([rest, digits]) => [...point, `[${digits}]`, rest]),
    ]);
    this.#known.set(key, rule);
    return rule;
  }
}

/** The value is `digits` times ten to the `exponent`, as it was written. */
function decimalOf(value: number): { digits: bigint; exponent: number } {
  const [mantissa = "", exponent] = value.toExponential().split("e");
  const [whole, fraction = ""] = mantissa.split(".");
  return { digits: BigInt(whole + fraction), exponent: Number(exponent) - fraction.length };
}

function firstUnitFrom(bound: number, isExclusive: boolean, places: number): bigint {
  // Anything nearer to an exclusive bound would be read back as the bound itself.
  const gap = isExclusive ? Math.max(Math.abs(bound) * Number.EPSILON, Number.MIN_VALUE) : 0;
  const { digits, exponent } = decimalOf(Math.min(bound + gap, Number.MAX_VALUE));
  const scale = 10n ** BigInt(Math.abs(exponent + places));
  return exponent + places >= 0 ? digits * scale : digits / scale + (digits % scale > 0n ? 1n : 0n);
}

function greatest(values: readonly bigint[]): bigint {
  return values.toSorted((a, b) => (a > b ? -1 : 1))[0] ?? 0n;
}

function gcd(a: bigint, b: bigint): bigint {
  return b === 0n ? a : gcd(b, a % b);
}
