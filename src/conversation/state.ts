import { isDeepStrictEqual } from "node:util";
import { expectObject } from "../core/checks";
import { frozenJson, type JsonObject } from "../core/json";

export function stateText(state: object): string {
  return JSON.stringify(frozenJson(expectObject(state as JsonObject, "state"), "state"));
}

/**
 * Gives `own` the changes that another writer made from `base` to `stored`, key by key. False, with nothing changed,
 * if both changed one key: even equal values may be two increments.
 */
export function mergeStates(own: JsonObject, base: JsonObject, stored: JsonObject): boolean {
  const differs = (state: JsonObject, key: string): boolean => !isDeepStrictEqual(state[key], base[key]);
  const theirs = Object.keys({ ...base, ...stored }).filter((key) => differs(stored, key));
  if (theirs.some((key) => differs(own, key))) return false;
  for (const key of theirs) {
    const property = Object.getOwnPropertyDescriptor(stored, key);
    if (property) Object.defineProperty(own, key, property);
    else delete own[key];
  }
  return true;
}
