import { randomUUID } from "node:crypto";
import { readToolCall, type ToolCall } from "./calls";
import { expectArray, expectBoolean, expectObject, expectOneOf, expectString, invalid, isText } from "./checks";
import type { StopReason } from "./generation";
import { frozenJson, type JsonObject } from "./json";

const MAX_CALLS = 1024;

export type Role = "system" | "user" | "assistant" | "tool";

export interface PromptMessage {
  readonly role: Role;
  readonly content: string;
  readonly reasoning?: string;
  readonly toolCalls?: readonly ToolCall[];
  /** For a tool's result: the call that it answers. */
  readonly toolCallId?: string;
  /** The tokens that the model generated for this reply. They are used only where they spell its text. */
  readonly tokenIds?: readonly number[];
  /** The length of its text, if that has been counted. */
  readonly tokens?: number;
}

export type Timings = {
  /** From the call to the first token; absent if there was none. */
  readonly firstTokenMs?: number;
  readonly totalMs: number;
  /** After the first token; 0 if there was no second. */
  readonly tokensPerSecond: number;
};

export interface MessageInput {
  role: Role;
  content: string;
  /** A reply's thinking. */
  reasoning?: string;
  /** A reply's calls. */
  toolCalls?: readonly ToolCall[];
  /** The call that a tool's result answers. */
  toolCallId?: string;
  /** Keeps the message's turn in the window when older ones leave. */
  pinned?: boolean;
  /** The application's own; never shown to the model. */
  metadata?: JsonObject;
}

export interface Message extends Readonly<MessageInput>, PromptMessage {
  readonly id: string;
  /** Milliseconds since 1970. */
  readonly time: number;
  /** The exact length of its text, without the template around it. */
  readonly tokens: number;
  readonly stopReason?: StopReason;
  readonly timings?: Timings;
}

export function readMessageInput(input: MessageInput, name: string): MessageInput {
  const { role, content, reasoning, toolCalls = [], toolCallId, pinned, metadata } = expectObject(input, name);
  const calls = expectArray(toolCalls, `the calls of ${name}`, MAX_CALLS).map(readToolCall);
  if (role !== "assistant" && (calls.length > 0 || reasoning))
    throw invalid("an assistant's message", `the calls or reasoning of ${name}`, role);
  return {
    role: expectOneOf(role, `the role of ${name}`, ["system", "user", "assistant", "tool"]),
    content: isText(content, `the content of ${name}`),
    ...(reasoning && { reasoning: isText(reasoning, `the reasoning of ${name}`) }),
    ...(calls.length > 0 && { toolCalls: Object.freeze(calls) }),
    ...(role === "tool" && { toolCallId: expectString(toolCallId, `the call id of ${name}`, 256) }),
    ...(expectBoolean(pinned ?? false, "pinned") && { pinned }),
    ...(metadata !== undefined && { metadata: frozenJson(expectObject(metadata, "metadata"), "metadata") }),
  };
}

export function createMessage(fields: Omit<Message, "id" | "time">): Message {
  return freezeMessage({ id: randomUUID(), time: Date.now(), ...fields });
}

/** The token ids are the engine's business, so they do not show when a message is printed or compared. */
export function freezeMessage({ tokenIds, ...shown }: Message): Message {
  if (tokenIds?.length) Object.defineProperty(shown, "tokenIds", { value: Object.freeze([...tokenIds]) });
  return Object.freeze(shown);
}

/** The calls of the last reply that have no result yet. */
export function unansweredCalls(messages: { at(index: number): PromptMessage | undefined }): ToolCall[] {
  const answered = new Set<string | undefined>();
  let index = -1;
  for (; messages.at(index)?.role === "tool"; index--) answered.add(messages.at(index)?.toolCallId);
  return (messages.at(index)?.toolCalls ?? []).filter(({ id }) => !answered.has(id));
}
