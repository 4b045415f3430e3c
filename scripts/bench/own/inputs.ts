import { execFile } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { request } from "node:http";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { promisify } from "node:util";
import { generateText } from "ai";
import { Conversation, fromOpenAIMessages, memoryStore, toOpenAIMessages } from "kvchat";
import { kvchat } from "kvchat/ai-sdk";
import { ChatKvchat } from "kvchat/langchain";
import { startServer } from "../../../dist/src/server/server";
import { root } from "../../shell";
import { vendored } from "../../vendor";
import { rounded, table } from "../statistics";
import { history, observe, scratchFolder, tinyEngine } from "./probes";

type Work = () => unknown;
/** Prepares a call on an input of the given size. */
type Case = (size: number) => Work | Promise<Work>;

const fromLlamaCpp = (path: string): string => readFileSync(join(vendored, path), "utf8");
const samples: Record<string, string> = {
  prose: fromLlamaCpp("CONTRIBUTING.md") + fromLlamaCpp("SECURITY.md"),
  code: fromLlamaCpp("src/llama-context.cpp"),
  Chinese: Array.from({ length: 5000 }, (_, index) =>
    index % 13 ? String.fromCodePoint(0x4e00 + ((index * 7919) % 2500)) : "，",
  ).join(""),
  emoji: Array.from({ length: 500 }, (_, index) => String.fromCodePoint(0x1f600 + ((index * 31) % 80))).join(""),
  "no spaces": "abcdefghij",
};

let serial = 0;
/** Never the same text twice, so that no memo helps. */
const textOf = (kind: string, length: number): string =>
  `${serial++}`.padEnd(length, samples[kind]!.slice(serial % 7)).toWellFormed();
const refused = (error: { code?: string }): void => {
  if (!/CONTEXT_OVERFLOW|INVALID_ARGUMENT/.test(error.code ?? "")) throw error;
};

/** Every public call, on a tiny model with a 150,000-token vocabulary, at a usual size and at larger ones. */
export async function inputs(): Promise<string> {
  const engine = await tinyEngine({ contextSize: 8192 }, "qwen2");
  const server = await startServer(engine, {
    host: "127.0.0.1",
    port: 0,
    apiKeys: [],
    modelName: "m",
    store: memoryStore(),
  });
  const folder = scratchFolder();
  const path = join(folder, "chat.kvchat");
  const once = { maxTokens: 1 };
  const post = (endpoint: string, body: object): Work => {
    const bytes = Buffer.from(JSON.stringify(body));
    // `fetch` would copy the body, and that would count as the server's stall.
    return () =>
      new Promise((resolve, reject) =>
        request(`${server.url}/v1/${endpoint}`, { method: "POST" }, (response) => resolve(text(response)))
          .on("error", reject)
          .end(bytes),
      );
  };
  const onText =
    (kind: string, call: (text: string) => Promise<unknown>): Case =>
    (size) => {
      const text = textOf(kind, size);
      return () => call(text).catch(refused);
    };
  const onChat =
    (call: (chat: Conversation) => Work | Promise<Work>): Case =>
    async (size) => {
      const chat = new Conversation(engine);
      await chat.append(history(size));
      await chat.send("Hello", once);
      await engine.idle();
      return call(chat);
    };

  const byCharacters: Record<string, Case> = {
    ...Object.fromEntries(
      Object.keys(samples).map((kind) => [
        `\`send\`, ${kind}`,
        onText(kind, (text) => new Conversation(engine).send(text, once)),
      ]),
    ),
    "`prefill`": onText("prose", (text) => new Conversation(engine).prefill(text)),
    "`Tokenizer.encodeAsync`": onText("code", (text) => engine.tokenizer.encodeAsync(text)),
    "AI SDK": onText("prose", (prompt) => generateText({ model: kvchat(engine, once), prompt })),
    LangChain: onText("prose", (text) => new ChatKvchat({ engine, settings: once }).invoke(text)),
    "`/v1/chat/completions`": (size) =>
      post("chat/completions", { max_tokens: 1, messages: [{ role: "user", content: textOf("code", size) }] }),
    "`/v1/responses`": (size) => post("responses", { max_output_tokens: 1, input: textOf("prose", size) }),
  };
  const byMessages: Record<string, Case> = {
    "`append`":
      (size, messages = history(size)) =>
      () =>
        new Conversation(engine).append(messages),
    "`edit`": onChat((chat) => () => chat.edit(chat.messages.at(-2)!.id, "Hi", once)),
    "`regenerate`": onChat((chat) => () => chat.regenerate(once)),
    "`fork`": onChat((chat) => () => chat.fork()),
    "`branches`, `checkout`": onChat((chat) => () => chat.checkout(chat.branches()[0]!.messages[0]!.id)),
    "`toJSON`": onChat((chat) => () => chat.toJSON()),
    "`fromJSON`": onChat(
      (chat, json = chat.toJSON()) =>
        () =>
          Conversation.fromJSON(engine, json),
    ),
    "`save`": onChat((chat) => () => chat.save(path)),
    "`restore`": onChat((chat) => chat.save(path).then(() => () => Conversation.restore(engine, path))),
    "`fromOpenAIMessages`": onChat(
      (chat, plain = toOpenAIMessages(chat)) =>
        () =>
          fromOpenAIMessages(plain),
    ),
    "`kvchat inspect` (a whole process)": onChat((chat) => {
      writeFileSync(join(folder, "chat.json"), JSON.stringify(toOpenAIMessages(chat)));
      return () =>
        promisify(execFile)(process.execPath, [
          join(root, "dist/src/cli/main.js"),
          "inspect",
          join(folder, "chat.json"),
        ]);
    }),
  };

  async function measure(cases: Record<string, Case>, sizes: number[], unit: string): Promise<string> {
    const rows: string[][] = [];
    for (const [name, prepare] of Object.entries(cases)) {
      const cells: string[] = [];
      for (const size of [sizes[0]!, ...sizes]) {
        const { ms, stallMs, extraMb } = await observe(await prepare(size));
        cells.push([rounded(ms), Math.round(stallMs), Math.round(extraMb)].join(" / "));
        await engine.idle();
      }
      rows.push([name, ...cells.slice(1)]);
    }
    return table(["Time, ms / longest stall, ms / extra MB", ...sizes.map((size) => `${rounded(size)} ${unit}`)], rows);
  }
  const tables = [
    await measure(byCharacters, [400, 4000, 1_000_000, 17_000_000], "characters"),
    await measure(byMessages, [100, 1000, 10_000], "messages"),
  ];
  await server.drain();
  await engine.dispose();
  return tables.join("\n\n");
}
