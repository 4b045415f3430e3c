import { randomInt } from "node:crypto";
import { expectObject, expectString, invalid } from "./checks";
import { isWithin, type JsonObject, MAX_DEPTH } from "./json";

export type ToolCall = {
  readonly id: string;
  readonly name: string;
  /** JSON text, byte for byte as it was written, so that it renders the same after any reload. */
  readonly arguments: string;
};

export interface ToolDefinition {
  readonly name: string;
  readonly description: string;
  /** A JSON Schema. */
  readonly parameters: JsonObject;
}

export type ToolChoice = "auto" | "required" | "none" | { name: string };

const MAX_ARGUMENTS_LENGTH = 2 ** 22;
/** llama.cpp takes quadratic time in the keys of an object. */
const MAX_KEYS = 4096;
/** Each may be an object to allocate while the event loop waits. */
const MAX_BRACKETS = 100_000;

/** Mistral's templates insist on nine letters or digits. */
export function newCallId(): string {
  return randomInt(36 ** 8, 36 ** 9).toString(36);
}

export function expectToolName(name: unknown): string {
  if (typeof name === "string" && /^[\w.-]{1,128}$/.test(name)) return name;
  throw invalid("1 to 128 letters, digits, dots, dashes or underscores", "a tool's name", name);
}

/** Undefined unless they are the JSON text of an object. */
export function parseArguments(text: string): JsonObject | undefined {
  try {
    return expectObject(JSON.parse(text), "arguments");
  } catch {
    return undefined;
  }
}

export function isArgumentObject(text: string): boolean {
  const parsed = parseArguments(text);
  return parsed !== undefined && isWithin(parsed, MAX_DEPTH + 1);
}

/** A call that a model has just made. */
export function readToolCall(call: ToolCall): ToolCall {
  const read = readPastCall(call);
  if (isArgumentObject(read.arguments)) return read;
  throw invalid("the JSON text of an object", "a call's arguments", read.arguments);
}

/** A call in a history. Its arguments may be broken, as when the reply was cut off and the client answered with an error. */
export function readPastCall(call: ToolCall): ToolCall {
  const { id, name, arguments: given } = expectObject(call, "a tool call");
  const text = expectString(given, "a call's arguments", MAX_ARGUMENTS_LENGTH) || "{}";
  if (text.length > MAX_BRACKETS && text.split(/[[{]/, MAX_BRACKETS + 2).length > MAX_BRACKETS + 1)
    throw invalid(`at most ${MAX_BRACKETS} opening brackets`, "a call's arguments", text);
  if (!isWithin(parseArguments(text), MAX_DEPTH + 1, MAX_KEYS))
    throw invalid(`at most ${MAX_KEYS} keys to an object, and ${MAX_DEPTH} levels,`, "a call's arguments", text);
  return Object.freeze({ id: expectString(id, "a call's id", 256), name: expectToolName(name), arguments: text });
}

/** A model's own call is stored whatever its name or size, so the limits on input do not apply when it is read back. */
export function readStoredCall(call: ToolCall): ToolCall {
  const { id, name, arguments: given } = expectObject(call, "a tool call");
  const text = expectString(given, "a call's arguments") || "{}";
  return Object.freeze({
    id: expectString(id, "a call's id"),
    name: expectString(name, "a call's name"),
    arguments: text,
  });
}
