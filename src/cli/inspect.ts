import { parseArgs } from "node:util";
import { Transcript } from "../conversation/transcript";
import { KvchatError } from "../core/errors";
import type { PromptMessage } from "../core/messages";
import { toOpenAIMessages } from "../core/openai-shape";
import { readSnapshot } from "../kv/snapshot-file";
import { readMessageFile } from "./chat-files";
import { megabytes, preview, printable, printFields } from "./terminal";

export const usage: string = `Usage: kvchat inspect FILE [--json]

Checks and describes a snapshot or a file of OpenAI-style messages, without a model.
--json prints the messages as an OpenAI-style array instead.`;

interface Description {
  system?: string;
  messages: readonly PromptMessage[];
  fields: [string, string][];
}

export async function run(args: string[]): Promise<void> {
  const { values, positionals } = parseArgs({ args, options: { json: { type: "boolean" } }, allowPositionals: true });
  if (positionals.length !== 1) throw new KvchatError("INVALID_ARGUMENT", usage);
  const plain = await readMessageFile(positionals[0]!);
  const description: Description = plain
    ? { messages: plain, fields: [["Format", "OpenAI-style messages"]] }
    : await describeSnapshot(positionals[0]!);
  const messages = toOpenAIMessages(description);
  if (values.json)
    return console.log(
      JSON.stringify(messages, null, 2).replace(
        /[\x7f-\x9f]/g,
        (control) => `\\u00${control.charCodeAt(0).toString(16)}`,
      ),
    );
  printFields([...description.fields, ["Messages", String(messages.length)]]);
  console.log(printable(messages.map(({ role, content }) => `\n${role.padEnd(13)}${preview(content)}`).join("")));
}

async function describeSnapshot(path: string): Promise<Description> {
  const { conversation, kv } = await readSnapshot(path);
  const { id, owner, createdAt, system, history } = await Transcript.fromRecords([conversation], path);
  const fields: [string, string][] = [
    ["Format", "kvchat snapshot"],
    ["Id", id],
    ["Owner", owner ?? "none"],
    ["Created", new Date(createdAt).toISOString()],
    ["Branches", String(history.branches().length)],
  ];
  if (typeof kv === "string") {
    fields.push(["KV state", `unusable: ${kv}`]);
  } else {
    const tokens = kv.segments.reduce((sum, segment) => sum + segment.tokens.length, 0);
    const bytes = [...kv.segments, ...kv.checkpoints].reduce((sum, part) => sum + part.data.length, 0);
    fields.push(
      ["KV state", `${tokens} tokens, ${megabytes(bytes)}, ${kv.fingerprint.kvType}`],
      ["Weights", kv.fingerprint.weights],
    );
  }
  return { system, messages: history.messages, fields };
}
