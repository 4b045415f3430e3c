import type { JsonObject } from "../core/json";
import type { SchemaCompiler } from "./compiler";
import { Rule, repeat, SPACE, type Term } from "./rules";
import { asSchema, listOf, numbersOf } from "./subschemas";

export function arrayRule(parts: readonly JsonObject[], compiler: SchemaCompiler): Rule {
  const shapes = parts.map(({ prefixItems, items, additionalItems }) =>
    Array.isArray(items) ? { first: items, rest: additionalItems } : { first: listOf(prefixItems), rest: items },
  );
  const itemAt = (index: number): Rule =>
    compiler.ruleFor(shapes.map(({ first, rest }) => asSchema(first[index] ?? rest)));
  const placed = Math.max(0, ...shapes.map(({ first }) => first.length));
  let least = Math.max(0, ...numbersOf(parts, "minItems"));
  let most = Math.min(...numbersOf(parts, "maxItems"));
  // A tuple that does not say otherwise is meant to have each of its items, and no more.
  if (compiler.reading !== "literal" && placed > 0) {
    if (numbersOf(parts, "minItems").length === 0) least = Math.min(placed, most);
    if (shapes.every(({ rest }) => rest === undefined)) most = Math.min(most, Math.max(placed, least));
  }

  const spelt = Math.max(1, placed);
  let rest = repeat(new Rule([['","', SPACE, itemAt(spelt)]]), least - spelt, most - spelt);
  for (let index = spelt - 1; index >= 0; index--) {
    const item: Term[] = [...(index > 0 ? ['","'] : []), SPACE, itemAt(index), rest];
    rest = new Rule([...(index >= least && index <= most ? [[]] : []), item]);
  }
  return new Rule([['"["', rest, SPACE, '"]"']]);
}
