import { randomUUID } from "node:crypto";
import { readPastCall, readStoredCall, type ToolCall } from "./calls";
import { expectBoolean, expectObject, expectOneOf, invalid, is, isText } from "./checks";
import type { StopReason } from "./generation";
import { frozenJson, type JsonObject } from "./json";
import { type Part, type PartInput, readParts } from "./parts";

/** In one request of a caller that sends its whole history. */
export const MAX_MESSAGES = 50_000;

const INPUT = { text: isText, callId: is.string(256), calls: is.list(readPastCall, 1024) };
const STORED = { text: is.string(), callId: is.string(), calls: is.list(readStoredCall) };

export type Role = "system" | "user" | "assistant" | "tool";

export interface PromptMessage {
  readonly role: Role;
  readonly content: string;
  /** Given if it has images: its text and images in order. */
  readonly parts?: readonly PartInput[];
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
  /** Text and images, with an empty `content`, for a user's message or a tool's result. */
  parts?: readonly PartInput[];
  /** A reply's thinking. */
  reasoning?: string;
  /** A reply's calls. */
  toolCalls?: readonly ToolCall[];
  /** The call that a tool's result answers. */
  toolCallId?: string;
  /** Keeps the message's turn in the window when older ones leave. */
  pinned?: boolean;
  /** The application's own; never shown to the model. */
  metadata?: object;
}

/** An input once it has been checked. */
export interface ReadMessage extends MessageInput {
  parts?: readonly Part[];
  metadata?: JsonObject;
}

export interface Message extends Readonly<MessageInput>, PromptMessage {
  readonly parts?: readonly Part[];
  readonly metadata?: JsonObject;
  readonly id: string;
  /** Milliseconds since 1970. */
  readonly time: number;
  /** The exact length of its text and images, without the template around it. */
  readonly tokens: number;
  readonly stopReason?: StopReason;
  readonly timings?: Timings;
}

export function readMessageInput(input: MessageInput, name: string): ReadMessage {
  return readMessage(input, name, INPUT);
}

/** Without the limits on input: what was stored must open. */
export function readStoredMessage(input: MessageInput, name: string): ReadMessage {
  return readMessage(input, name, STORED);
}

function readMessage(input: MessageInput, name: string, checks: typeof INPUT): ReadMessage {
  const { role, reasoning, toolCalls = [], toolCallId, pinned, metadata } = expectObject(input, name);
  const { content, parts } = input.parts === undefined ? { content: input.content } : readParts(input.parts, name);
  if (input.parts && input.content && input.content !== content)
    throw invalid("no text but that of the parts", `the content of ${name}`, input.content);
  if (parts && role !== "user" && role !== "tool")
    throw invalid("a user's message or a tool's result", `the images of ${name}`, role);
  const calls = checks.calls(toolCalls, `the calls of ${name}`);
  if (role !== "assistant" && (calls.length > 0 || reasoning))
    throw invalid("an assistant's message", `the calls or reasoning of ${name}`, role);
  return {
    role: expectOneOf(role, `the role of ${name}`, ["system", "user", "assistant", "tool"]),
    content: checks.text(content, `the content of ${name}`),
    ...(parts && { parts }),
    ...(reasoning && { reasoning: checks.text(reasoning, `the reasoning of ${name}`) }),
    ...(calls.length > 0 && { toolCalls: Object.freeze(calls) }),
    ...(role === "tool" && { toolCallId: checks.callId(toolCallId as string, `the call id of ${name}`) }),
    ...(expectBoolean(pinned ?? false, "pinned") && { pinned }),
    ...(metadata !== undefined && {
      metadata: frozenJson(expectObject(metadata as JsonObject, "metadata"), "metadata"),
    }),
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

/** Text of the assistant's that ends a history is unfinished, and the reply goes on from it. */
export function splitContinued<T extends MessageInput>(messages: readonly T[]): { before: readonly T[]; text: string } {
  const start = messages.findLastIndex(({ role, toolCalls }) => role !== "assistant" || toolCalls) + 1;
  const texts = messages.slice(start).flatMap(({ content }) => content || []);
  return { before: start === messages.length ? messages : messages.slice(0, start), text: texts.join("\n\n") };
}
