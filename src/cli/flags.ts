import { expectOneOf, invalid } from "../core/checks";
import type { WindowPolicy } from "../turn/window/policy";
import { recall } from "../turn/window/recall";
import { summarize } from "../turn/window/summarize";
import { truncateHead } from "../turn/window/truncate-head";

/** A flag as `parseArgs` takes it, with its line of `--help`. `value` is what that line calls its argument. */
export interface Flag<Type extends "string" | "boolean"> {
  type: Type;
  value: string;
  help: string;
}

export const text = (value: string, help: string): Flag<"string"> => ({ type: "string", value, help });
export const toggle = (help: string, value = ""): Flag<"boolean"> => ({ type: "boolean", value, help });

export function describeFlags(flags: Record<string, Flag<"string" | "boolean">>): string {
  return Object.entries(flags)
    .map(([name, { value, help }]) => `  ${`--${name} ${value}`.padEnd(22)}${help}`)
    .join("\n");
}

export function numberFlag<Name extends string>(values: Partial<Record<Name, string>>, name: Name): number | undefined {
  const typed = values[name];
  if (typed === undefined) return undefined;
  if (typed.trim() === "" || Number.isNaN(Number(typed))) throw invalid("a number", `--${name}`, typed);
  return Number(typed);
}

const POLICIES = { truncate: truncateHead, shift: () => truncateHead({ kv: "shift" }), summarize, recall };
export const POLICY_NAMES = Object.keys(POLICIES) as (keyof typeof POLICIES)[];

export function windowFlag(typed: string): WindowPolicy {
  return POLICIES[expectOneOf(typed.toLowerCase(), "--window", POLICY_NAMES)]();
}
