import { type ConversationJson, Transcript } from "../conversation/transcript";
import { expectArray, expectObject, invalid, isText } from "../core/checks";
import { KvchatError, rethrowAs } from "../core/errors";
import { parseJson } from "../core/json";
import { type MessageInput, readMessageInput } from "../core/messages";
import { readOpenAIMessages, textOf } from "./messages";
import { joinItems } from "./response-items";

// biome-ignore lint/suspicious/noExplicitAny: other programs' files, whose messages are checked after translation.
type Document = Record<string, any>;

const SHAREGPT_ROLES: Record<string, string> = { human: "user", gpt: "assistant", chatgpt: "assistant" };

/** The forms that a chat is saved in, each known by a key of its own. Those without `read` are only named. */
const FORMATS: { key: string; name: string; read?(document: Document): MessageInput[] }[] = [
  { key: "createdAt", name: "kvchat", read: readSavedConversation },
  { key: "messages", name: "OpenAI request or fine-tuning", read: ({ messages }) => readTurns(messages) },
  { key: "conversations", name: "ShareGPT", read: ({ conversations }) => readTurns(conversations) },
  { key: "mapping", name: "ChatGPT export", read: readChatGpt },
  { key: "instruction", name: "Alpaca" },
  { key: "input", name: "OpenAI Responses", read: ({ input }) => joinItems(input) },
  { key: "chat_messages", name: "Claude export" },
  { key: "contents", name: "Gemini" },
  { key: "kvchat", name: "kvchat store log (open it with Conversation.open)" },
];

/**
 * Reads a chat, ready for `append`: an OpenAI-style array, a saved request, the result of `toJSON`, or one chat in
 * the ShareGPT or ChatGPT export format. It also takes the text of such a JSON or JSON Lines file.
 */
export function fromOpenAIMessages(source: unknown): MessageInput[] {
  const items = [typeof source === "string" ? parseDocument(source) : source].flat() as Document[];
  const [first] = items;
  if (first === undefined || "role" in expectObject(first, "the messages") || "from" in first) return readTurns(items);
  const format = FORMATS.find(({ key }) => key in first && (key !== "createdAt" || isSavedConversation(first)));
  if (format === undefined) throw invalid("a role", "message 1", first);
  if (!format.read) throw new KvchatError("UNSUPPORTED", `This is in the format ${format.name}, which has no reader`);
  if (items.length > 1)
    throw new KvchatError("INVALID_ARGUMENT", `This ${format.name} data holds ${items.length} chats; give one of them`);
  try {
    const messages = format.read(first);
    const system = isText(textOf(first.system ?? first.instructions ?? "", "system") as string, "system");
    return system && system !== messages[0]?.content ? [{ role: "system", content: system }, ...messages] : messages;
  } catch (cause) {
    return rethrowAs((cause as KvchatError).code ?? "INVALID_ARGUMENT", `In this ${format.name} data`)(cause);
  }
}

/** JSON Lines become an array. */
export function parseDocument(text: string): Document {
  const lines = text.split("\n").filter((line) => line.trim() !== "");
  const isLines = lines.length > 1 && lines.every((line) => /^\s*\{.*\}\s*$/s.test(line));
  return isLines ? lines.map((line, index) => parseJson(line, `Line ${index + 1}`)) : parseJson(text, "The file");
}

export function isSavedConversation(document: Document): document is ConversationJson {
  return typeof document?.version === "number" && "createdAt" in document && "head" in document;
}

function readSavedConversation(json: Document): MessageInput[] {
  return Transcript.fromJSON(json as ConversationJson).history.messages.map((each) =>
    readMessageInput(each, "a message"),
  );
}

/** Datasets mix OpenAI's keys with ShareGPT's, whatever they call the list. */
function readTurns(turns: Document[]): MessageInput[] {
  const roleOf = (from: unknown): unknown => SHAREGPT_ROLES[String(from).trim().toLowerCase()] ?? from;
  const rename = (turn: Document): object => (turn?.from ? { role: roleOf(turn.from), content: turn.value } : turn);
  return readOpenAIMessages(expectArray(turns, "messages").map(rename));
}

/** The branch that was last shown, without the hidden messages and the steps of ChatGPT's own tools. */
function readChatGpt({ mapping, current_node }: Document): MessageInput[] {
  const branch = new Set<Document>();
  let node = expectObject(mapping?.[current_node], "the ChatGPT export's current_node");
  for (; node && !branch.has(node); node = mapping[node.parent]) branch.add(node);
  const messages = [...branch].reverse().flatMap(({ message }) => {
    const { author, content, metadata, recipient = "all" } = message ?? {};
    const isShown = author?.role !== "tool" && recipient === "all" && !metadata?.is_visually_hidden_from_conversation;
    const parts = content?.parts?.map?.((part: Document) => (part?.content_type ? { type: part.content_type } : part));
    return isShown && parts?.some(Boolean) ? { role: author?.role, content: parts } : [];
  });
  return readOpenAIMessages(messages);
}
