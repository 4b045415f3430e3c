import type { JsonObject } from "../core/json";
import { entriesOf, isObject, mapSchemas } from "../grammar/subschemas";

/** Templates take each property's schema for an object, so `true` and `false` are written as the objects that equal them. */
export function forTemplate(schema: JsonObject): JsonObject {
  return mapSchemas(schema, (own) => {
    if (!isObject(own.properties)) return own;
    const asObjects = entriesOf(own.properties).map(([name, each]) => [name, each === true ? {} : each || { not: {} }]);
    return { ...own, properties: Object.fromEntries(asObjects) };
  });
}
