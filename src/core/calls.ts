import { randomInt } from "node:crypto";
import { expectObject, expectString, invalid } from "./checks";
import { frozenJson, type JsonObject } from "./json";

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

/** Mistral's templates insist on nine letters or digits. */
export function newCallId(): string {
  return randomInt(36 ** 8, 36 ** 9).toString(36);
}

export function expectToolName(name: unknown): string {
  if (typeof name === "string" && /^[\w.-]{1,128}$/.test(name)) return name;
  throw invalid("1 to 128 letters, digits, dots, dashes or underscores", "a tool's name", name);
}

export function isArgumentObject(text: string): boolean {
  try {
    return Boolean(frozenJson(expectObject(JSON.parse(text), "arguments"), "arguments"));
  } catch {
    return false;
  }
}

export function readToolCall(call: ToolCall): ToolCall {
  const { id, name, arguments: given } = expectObject(call, "a tool call");
  const text = expectString(given, "a call's arguments", MAX_ARGUMENTS_LENGTH) || "{}";
  if (!isArgumentObject(text)) throw invalid("the JSON text of an object", "a call's arguments", text);
  return Object.freeze({ id: expectString(id, "a call's id", 256), name: expectToolName(name), arguments: text });
}
