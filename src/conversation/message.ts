import { randomUUID } from "node:crypto";
import type { PromptMessage, Role, StopReason } from "../engine/engine";
import { MAX_MESSAGE_LENGTH } from "../engine/generation-options";
import { expectBoolean, expectObject, expectOneOf, expectString } from "../expect";
import { frozenJson, type JsonObject } from "../json";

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
  /** Keeps the message's turn in the window when older ones leave. */
  pinned?: boolean;
  /** The application's own; never shown to the model. */
  metadata?: JsonObject;
}

export interface Message extends Readonly<MessageInput>, PromptMessage {
  readonly id: string;
  /** Milliseconds since 1970. */
  readonly time: number;
  /** The exact length of the content, without the template around it. */
  readonly tokens: number;
  readonly stopReason?: StopReason;
  readonly timings?: Timings;
}

export function readMessageInput(input: MessageInput, name: string): MessageInput {
  const { role, content, pinned, metadata } = expectObject(input, name);
  return {
    role: expectOneOf(role, `the role of ${name}`, ["system", "user", "assistant"]),
    content: expectString(content, `the content of ${name}`, MAX_MESSAGE_LENGTH),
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
