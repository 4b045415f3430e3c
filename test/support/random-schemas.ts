import { seeded } from "./random";

const NAMES = ["a", "b", "c", "é/~"];
const NUMBERS = [-120, -7.5, -1, 0, 0.25, 1, 2, 9, 10, 99.9, 100, 1234];
const TEXTS = ["", "a", "ab", "a1", "12", "B-c", 'a"b', "日本", "a\nb"];
const PATTERNS = [
  "^a",
  "b$",
  "^\\d{2}$",
  "^[a-c]+\\d?$",
  "^(?=.*\\d)\\w{2,4}$",
  '^[^a-z]|"',
  "\\bB\\b",
  "^\\p{L}*$",
  "^(a*|b)*$",
];

/** Seeded schemas over the keywords that sampling enforces, and values near their edges. */
export function randomSchemas(seed: number) {
  const random = seeded(seed);
  const pick = (list) => list[Math.floor(random() * list.length)];
  const some = (fields) =>
    Object.fromEntries(Object.entries(fields).flatMap(([key, make]) => (random() < 0.35 ? [[key, make()]] : [])));
  const small = () => pick([0, 1, 2, 3]);
  const several = (make) => Array.from({ length: pick([1, 2, 2, 3]) }, make);
  const value = (depth = 0) =>
    pick([
      () => pick(NUMBERS),
      () => Math.floor(random() * 40) - 10,
      () => pick(TEXTS),
      () => pick([true, false, null]),
      ...(depth < 2
        ? [
            () => several(() => value(depth + 1)).slice(1),
            () => some(Object.fromEntries(NAMES.map((name) => [name, () => value(depth + 1)]))),
          ]
        : []),
    ])();
  const bound = () => pick(NUMBERS);
  const scalars = [
    () => ({
      type: pick(["integer", "number"]),
      ...some({ minimum: bound, maximum: bound, multipleOf: () => pick([2, 3, 10, 0.5, 0.25]) }),
      ...(random() < 0.4 && { [pick(["exclusiveMinimum", "exclusiveMaximum"])]: bound() }),
    }),
    () => ({
      type: "string",
      ...some({ minLength: small, maxLength: () => 1 + small(), pattern: () => pick(PATTERNS) }),
    }),
    () => ({ enum: [...new Set(several(() => pick([...NUMBERS, ...TEXTS, true, null])))] }),
    () => ({ type: pick(["boolean", "null", ["integer", "null"], ["string", "boolean"]]) }),
  ];
  const combined = (part) => [
    ...["anyOf", "oneOf", "oneOf", "allOf"].map((keyword) => () => ({ [keyword]: several(part) })),
    () => ({ allOf: [part()], not: part() }),
    () => Object.fromEntries(["if", "then", "else"].map((keyword) => [keyword, part()])),
  ];
  const scalarSchema = (depth = 0) =>
    pick([...scalars, ...scalars, ...(depth < 2 ? combined(() => scalarSchema(depth + 1)) : [])])();
  const schema = (depth = 0) => {
    const part = () => schema(depth + 1);
    const inside = () => (random() < 0.15 ? pick([true, false, { $ref: "#" }]) : part());
    const object = () => ({
      type: "object",
      properties: some(Object.fromEntries(NAMES.map((name) => [name, inside]))),
      ...some({
        required: () => [...new Set(several(() => pick(NAMES)))],
        additionalProperties: () => pick([false, false, inside()]),
        maxProperties: () => 1 + small(),
      }),
      ...(random() < 0.2 &&
        some({
          minProperties: () => 1,
          dependentRequired: () => ({ a: ["b"] }),
          patternProperties: () => ({ "^[ab]": part() }),
        })),
    });
    const array = () => ({
      type: "array",
      ...some({ items: inside, prefixItems: () => several(part), minItems: small, maxItems: small }),
    });
    if (depth >= 3) return pick(scalars)();
    return pick([
      object,
      object,
      object,
      object,
      array,
      array,
      ...(depth > 0 ? [...scalars, ...scalars] : []),
      ...combined(part),
    ])();
  };
  return { schema, scalarSchema, value };
}
