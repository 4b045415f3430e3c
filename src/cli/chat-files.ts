import { isUtf8 } from "node:buffer";
import { open, readFile } from "node:fs/promises";
import type { Behaviour } from "../conversation/behaviour";
import { Conversation } from "../conversation/conversation";
import type { Engine } from "../core/engine";
import { hasCode, KvchatError, rethrowAs } from "../core/errors";
import { readRange, withFile, writeAtomically } from "../core/files";
import { toOpenAIMessages } from "../core/openai-shape";
import { isSnapshot } from "../kv/snapshot-file";
import { fromOpenAIMessages, isSavedConversation, parseDocument } from "../protocols/documents";

/** The JSON in a file; undefined if it is a snapshot. */
export async function readChatFile(path: string): Promise<object | undefined> {
  const start = await withFile(open(path), (file) => readRange(file, 0, 8)).catch((cause) =>
    rethrowAs(hasCode(cause, "ENOENT") ? "NOT_FOUND" : "STORE_FAILED", `Cannot read ${path}`)(cause),
  );
  if (isSnapshot(start)) return undefined;
  const bytes = await readFile(path);
  if (isUtf8(bytes)) return parseDocument(bytes.toString());
  throw new KvchatError("INVALID_ARGUMENT", `${path} is neither a snapshot nor UTF-8 text; save it as UTF-8`);
}

export async function loadChatFile(engine: Engine, path: string, behaviour: Behaviour): Promise<Conversation> {
  const document = await readChatFile(path);
  if (document === undefined) return Conversation.restore(engine, path, behaviour);
  if (isSavedConversation(document)) return Conversation.fromJSON(engine, document, behaviour);
  const messages = fromOpenAIMessages(document);
  const system = messages[0]?.role === "system" ? messages.shift()?.content : undefined;
  const chat = new Conversation(engine, { system, ...behaviour });
  await chat.append(messages);
  return chat;
}

/** A name that ends in .json gets plain messages; any other, a snapshot. */
export async function saveChatFile(chat: Conversation, path: string): Promise<void> {
  if (!/\.json$/i.test(path)) return chat.save(path);
  const text = `${JSON.stringify(toOpenAIMessages(chat), null, 2)}\n`;
  const writing = writeAtomically(path, (file) => file.writeFile(text), { secret: true });
  await writing.catch(rethrowAs("STORE_FAILED", `Cannot save ${path}`));
}
