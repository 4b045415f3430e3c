import { randomUUID } from "node:crypto";
import type { Engine, PromptMessage, Role, StopReason, ToolCall } from "../engine/engine";
import { MAX_MESSAGE_LENGTH } from "../engine/generation-options";
import { expectArray, expectBoolean, expectObject, expectOneOf, expectString, invalid } from "../expect";
import { frozenJson, type JsonObject } from "../json";
import { readToolCall } from "../tools/calls";

const MAX_CALLS = 1024;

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
    content: expectString(content, `the content of ${name}`, MAX_MESSAGE_LENGTH),
    ...(reasoning && { reasoning: expectString(reasoning, `the reasoning of ${name}`, MAX_MESSAGE_LENGTH) }),
    ...(calls.length > 0 && { toolCalls: Object.freeze(calls) }),
    ...(role === "tool" && { toolCallId: expectString(toolCallId, `the call id of ${name}`, 256) }),
    ...(expectBoolean(pinned ?? false, "pinned") && { pinned }),
    ...(metadata !== undefined && { metadata: frozenJson(expectObject(metadata, "metadata"), "metadata") }),
  };
}

export async function measureMessage(engine: Engine, input: MessageInput): Promise<Message> {
  return createMessage({ ...input, tokens: await countMessage(engine, input) });
}

export async function countMessage(engine: Engine, input: MessageInput): Promise<number> {
  const { content, reasoning = "", toolCalls = [] } = input;
  let tokens = 0;
  for (const text of [content, reasoning, ...toolCalls.map((call) => call.arguments)])
    if (text) tokens += await engine.countTokens(text);
  return tokens;
}

export function createMessage(fields: Omit<Message, "id" | "time">): Message {
  return freezeMessage({ id: randomUUID(), time: Date.now(), ...fields });
}

/** The token ids are the engine's business, so they do not show when a message is printed or compared. */
export function freezeMessage({ tokenIds, ...shown }: Message): Message {
  if (tokenIds?.length) Object.defineProperty(shown, "tokenIds", { value: Object.freeze([...tokenIds]) });
  return Object.freeze(shown);
}
