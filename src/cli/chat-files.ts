import { open, readFile } from "node:fs/promises";
import type { Behaviour } from "../conversation/behaviour";
import { Conversation } from "../conversation/conversation";
import type { Engine } from "../core/engine";
import { hasCode, KvchatError } from "../core/errors";
import { readRange, withFile, writeAtomically } from "../core/files";
import type { MessageInput } from "../core/messages";
import { toOpenAIMessages } from "../core/openai-shape";
import { isSnapshot } from "../kv/snapshot-file";
import { fromOpenAIMessages } from "../protocols/messages";

/** The messages of an OpenAI-style file; undefined if it is a snapshot. */
export async function readMessageFile(path: string): Promise<MessageInput[] | undefined> {
  const start = await withFile(open(path), (file) => readRange(file, 0, 8)).catch((cause) => {
    throw new KvchatError(
      hasCode(cause, "ENOENT") ? "NOT_FOUND" : "STORE_FAILED",
      `Cannot read ${path}: ${cause.message}`,
      { cause },
    );
  });
  if (isSnapshot(start)) return undefined;
  const bytes = await readFile(path);
  let text: string;
  try {
    text = new TextDecoder("utf-8", { fatal: true }).decode(bytes);
  } catch (cause) {
    throw new KvchatError("INVALID_ARGUMENT", `${path} is neither a snapshot nor UTF-8 text; save it as UTF-8`, {
      cause,
    });
  }
  return fromOpenAIMessages(text);
}

export async function loadChatFile(engine: Engine, path: string, behaviour: Behaviour): Promise<Conversation> {
  const messages = await readMessageFile(path);
  if (messages === undefined) return Conversation.restore(engine, path, behaviour);
  const system = messages[0]?.role === "system" ? messages.shift()!.content : undefined;
  const chat = new Conversation(engine, { system, ...behaviour });
  await chat.append(messages);
  return chat;
}

/** A name that ends in .json gets plain messages; any other, a snapshot. */
export async function saveChatFile(chat: Conversation, path: string): Promise<void> {
  if (!/\.json$/i.test(path)) return chat.save(path);
  const text = `${JSON.stringify(toOpenAIMessages(chat), null, 2)}\n`;
  await writeAtomically(path, (file) => file.writeFile(text), { secret: true }).catch((cause) => {
    throw new KvchatError("STORE_FAILED", `Cannot save ${path}: ${cause.message}`, { cause });
  });
}
