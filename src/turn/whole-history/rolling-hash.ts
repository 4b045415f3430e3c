import { parseArguments } from "../../core/calls";
import { digest } from "../../core/digest";
import type { Home } from "../../core/engine";
import { factsOf, type ImagePart } from "../../core/images";
import { breathe } from "../../core/lifetime";
import type { MessageInput } from "../../core/messages";
import { imagesOf } from "../../core/parts";

export interface Hashed {
  /** A hash of the scope, this message and all before it. */
  id: string;
  input: MessageInput;
}

/** Below this many characters, chats are too often alike to share a folder of blobs. */
const TELLING_LENGTH = 200;

export async function hashHistory({ owner, scope }: Home, messages: readonly MessageInput[]): Promise<Hashed[]> {
  const hashed: Hashed[] = [];
  for (const input of messages) {
    hashed.push({ id: hashAfter(hashed.at(-1)?.id ?? JSON.stringify([owner, scope]), input), input });
    await breathe();
  }
  return hashed;
}

/** Leaves out what clients drop or rewrite: reasoning, outer white space, call ids and the layout of arguments. */
export function hashAfter(
  previous: string | undefined,
  { role, content, parts = [], toolCalls = [] }: MessageInput,
): string {
  const calls = toolCalls.map(({ name, arguments: text }) => [name, parseArguments(text) ?? text]);
  const layout = parts.map((part) => (part.type === "text" ? part.text.trim().length : factsOf(part as ImagePart).id));
  return digest(JSON.stringify([previous, role, calls, ...layout]), content.trim());
}

/** Names a chat by the first of its requests that was long enough to tell it from others, or else by the last. */
export function chatKey(hashed: readonly Hashed[]): string | undefined {
  let length = 0;
  for (const [index, { id, input }] of hashed.entries()) {
    // A greeting before the first question is the same for everyone.
    if (length > 0 || input.role === "user") length += lengthOf(input);
    const next = hashed[index + 1]?.input;
    if (next === undefined || (length >= TELLING_LENGTH && next.role === "assistant")) return id;
  }
  return "";
}

export function lengthOf({ content, parts, reasoning = "", toolCalls = [] }: MessageInput): number {
  const attached = [...toolCalls.map((call) => call.arguments), ...imagesOf({ parts }).map(({ data }) => data)];
  return attached.reduce((sum, { length }) => sum + length, content.length + reasoning.length);
}
