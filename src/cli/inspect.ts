import { parseArgs } from "node:util";
import { Transcript } from "../conversation/transcript";
import { KvchatError } from "../core/errors";
import type { PromptMessage } from "../core/messages";
import { type OpenAIMessage, toOpenAIMessages } from "../core/openai-shape";
import type { SavedKv } from "../core/saved-kv";
import { readAhead } from "../kv/read-ahead";
import { withSnapshot } from "../kv/snapshot-file";
import { fromOpenAIMessages, isSavedConversation } from "../protocols/documents";
import { readChatFile } from "./chat-files";
import { megabytes, preview, printable, printFields } from "./terminal";

export const usage = `Usage: kvchat inspect FILE [--json]

Checks and describes a snapshot or a file of messages, without a model.
--json prints the messages as an OpenAI-style array instead.`;

type Fields = Record<string, string>;
type Description = { system?: string; messages: readonly PromptMessage[]; fields: Fields };

export async function run(args: string[]): Promise<void> {
  const { values, positionals } = parseArgs({ args, options: { json: { type: "boolean" } }, allowPositionals: true });
  const [path, ...others] = positionals;
  if (path === undefined || others.length > 0) throw new KvchatError("INVALID_ARGUMENT", usage);
  const description = await describeFile(path);
  const messages = toOpenAIMessages(description);
  // JSON leaves these control characters as they are, and a terminal would obey them.
  const escaped = (control: string): string => `\\u00${control.charCodeAt(0).toString(16)}`;
  if (values.json) return console.log(JSON.stringify(messages, null, 2).replace(/[\x7f-\x9f]/g, escaped));
  printFields({ ...description.fields, Messages: String(messages.length) });
  console.log(
    printable(messages.map(({ role, content }) => `\n${role.padEnd(13)}${preview(plainText(content))}`).join("")),
  );
}

async function describeFile(path: string): Promise<Description> {
  const document = await readChatFile(path);
  if (document === undefined) {
    return withSnapshot(path, async ({ conversation, kv }) => {
      const state = await describeKv(kv).catch((error) => describeKv(error.message as string));
      return describe("kvchat snapshot", await Transcript.fromRecords([conversation], path), state);
    });
  }
  if (isSavedConversation(document)) return describe("kvchat conversation", Transcript.fromJSON(document), {});
  return { messages: fromOpenAIMessages(document), fields: { Format: "OpenAI-style messages" } };
}

function describe(format: string, { id, owner, createdAt, system, history }: Transcript, more: Fields): Description {
  const [created, branches] = [new Date(createdAt).toISOString(), String(history.branches().length)];
  const fields = { Format: format, Id: id, Owner: owner ?? "none", Created: created, Branches: branches };
  return { system, messages: history.messages, fields: { ...fields, ...more } };
}

async function describeKv(kv: SavedKv | string): Promise<Fields> {
  if (typeof kv === "string") return { "KV state": `unusable: ${kv}` };
  const tokens = kv.segments.reduce((sum, segment) => sum + segment.tokens.length, 0);
  let bytes = 0;
  for await (const data of readAhead([...kv.segments, ...kv.checkpoints])) bytes += data.length;
  const { kvType, weights } = kv.fingerprint;
  return { "KV state": `${tokens} tokens, ${megabytes(bytes)}, ${kvType}`, Weights: weights };
}

function plainText(content: OpenAIMessage["content"]): string {
  return typeof content === "string"
    ? content
    : content.map((part) => (part.type === "text" ? part.text : "[image]")).join(" ");
}
