import type { JsonObject } from "../core/json";

/** JSON Schema's `number` is two of these, so that types can be intersected and negated as sets. */
export const KINDS = ["object", "array", "string", "integer", "fraction", "boolean", "null"] as const;
export type Kind = (typeof KINDS)[number];

const HINTS: [Kind[], string[]][] = [
  [["object"], ["properties", "required", "additionalProperties", "patternProperties"]],
  [["array"], ["items", "prefixItems"]],
  [["string"], ["pattern", "format", "minLength", "maxLength"]],
  [
    ["integer", "fraction"],
    ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"],
  ],
];

/** The kinds of value that all of `parts` allow by their `type`. */
export function kindsOf(parts: readonly JsonObject[]): Kind[] {
  const allows = (type: unknown, kind: Kind): boolean =>
    type === kind || (type === "number" && (kind === "integer" || kind === "fraction"));
  return KINDS.filter((kind) =>
    parts.every(({ type }) => type === undefined || [type].flat().some((each) => allows(each, kind))),
  );
}

/** A schema with `properties` and no `type` allows a string too, but its author means an object. */
export function intendedKinds(parts: readonly JsonObject[]): Kind[] {
  const isUsed = (keyword: string): boolean => parts.some((part) => keyword in part);
  const hinted = HINTS.flatMap(([kinds, keywords]) => (keywords.some(isUsed) ? kinds : []));
  return isUsed("type") || hinted.length === 0 ? kindsOf(parts) : hinted;
}
