import type { Json, JsonObject } from "../core/json";
import { emptyRanges, isObject, mapSchemas, mapValues } from "../core/subschemas";

const BOUNDS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"];
const ROOT = "kvchat_root";

/**
 * A schema that llama.cpp can turn into a grammar. It loops without end on bounds that overflow or cross, and knows
 * neither `true` for a property nor a reference to the root. Whatever is dropped here is still checked in the reply.
 */
export function forGrammar(schema: JsonObject): JsonObject {
  let refersToRoot = false;
  const tamed = mapSchemas(schema, (own) => {
    const isUnsafe = (keyword: string): boolean => Math.abs(Number(own[keyword])) > Number.MAX_SAFE_INTEGER;
    const crossed = emptyRanges(own).filter(({ type }) => type !== "integer" || own.type !== "number");
    const dropped = [...BOUNDS.filter(isUnsafe), ...crossed.flatMap(({ low, high }) => [low, high])];
    const kept = Object.fromEntries(Object.entries(own).filter(([keyword]) => !dropped.includes(keyword)));
    if (isObject(own.properties)) kept.properties = withoutBooleans(own.properties);
    if (own.$ref === "#") {
      kept.$ref = `#/$defs/${ROOT}`;
      refersToRoot = true;
    }
    return kept;
  });
  if (!refersToRoot) return tamed;
  const { $defs, ...root } = tamed;
  return { ...root, $defs: { ...(isObject($defs) && $defs), [ROOT]: root } };
}

function withoutBooleans(properties: JsonObject): Json {
  const allowed = Object.fromEntries(Object.entries(properties).filter(([, schema]) => schema !== false));
  return mapValues(allowed, (_name, schema) => (schema === true ? {} : schema));
}
