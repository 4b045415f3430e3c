import { randomInt } from "node:crypto";
import type { PromptMessage, ToolCall } from "../engine/engine";
import { expectObject, expectString, invalid } from "../expect";
import { frozenJson } from "../json";

export const MAX_ARGUMENTS_LENGTH: number = 2 ** 22;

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

/** The calls of the last reply that have no result yet. */
export function unansweredCalls(messages: { at(index: number): PromptMessage | undefined }): ToolCall[] {
  const answered = new Set<string | undefined>();
  let index = -1;
  for (; messages.at(index)?.role === "tool"; index--) answered.add(messages.at(index)!.toolCallId);
  return (messages.at(index)?.toolCalls ?? []).filter(({ id }) => !answered.has(id));
}
