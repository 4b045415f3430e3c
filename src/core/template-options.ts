import { expectObject, expectOneOf, invalid, optional } from "./checks";
import { frozenJson, type JsonObject } from "./json";

/** From least to most. */
export const EFFORTS = ["minimal", "low", "medium", "high", "xhigh", "max"] as const;
export type Reasoning = boolean | (typeof EFFORTS)[number];

/** kvchat and llama.cpp set these, and the prompt's structure depends on them. */
const RESERVED = /^(messages|tools|[be]os_token|add_generation_prompt|kvchat_.*)$/;
const MAX_VARIABLES_LENGTH = 2 ** 16;

/** A conversation takes these, and so does each of its turns. */
export const templateOptions = {
  /** False switches a thinking model's reasoning off. A level gives the template's nearest, if it has levels. */
  reasoning: optional(readReasoning),
  /** More variables for the chat template, such as `{ model_identity: "…" }`. */
  templateVariables: optional(readVariables),
};

/** Clients of other servers switch it off through the template's own variable. */
export function isReasoningOff(reasoning: Reasoning | undefined, variables: JsonObject | undefined): boolean {
  return reasoning === false || variables?.enable_thinking === false;
}

function readReasoning(reasoning: Reasoning, name: string): Reasoning {
  return typeof reasoning === "boolean" ? reasoning : expectOneOf(reasoning, `${name}, if not true or false,`, EFFORTS);
}

function readVariables(given: JsonObject, name: string): JsonObject {
  const variables = frozenJson(expectObject(given, name), name);
  const { length } = JSON.stringify(variables);
  if (length > MAX_VARIABLES_LENGTH) throw invalid(`at most ${MAX_VARIABLES_LENGTH} characters of JSON`, name, length);
  const reserved = Object.keys(given).find((key) => RESERVED.test(key));
  if (reserved !== undefined) throw invalid("names that kvchat does not set itself", name, reserved);
  return variables;
}
