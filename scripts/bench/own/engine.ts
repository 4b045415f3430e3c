import { readFileSync, statSync } from "node:fs";
import { readFile, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { Conversation, loadEngine, tool } from "kvchat";
import { Context, Model } from "kvchat/native";
import { ChatTemplate } from "../../../src/llama/chat-template";
import { Model as SourceModel } from "../../../src/llama/model";
import { ReplyParser } from "../../../src/output/reply-parser";
import { words } from "../../../test/support/random";
import { llamaCppModels } from "../../../test/support/vocabularies";
import { stockTool } from "../../llama-tools";
import { capture } from "../../shell";
import type { Plan } from "../compare";
import { median, repeated, rounded, table, timed, withSpread } from "../statistics";
import { observe, observeProcess, scratchFolder, settledMemory, tinyEngine } from "./probes";

const figures = (rows: [string, string][]): string => table(["Figure", "Value"], rows);

export async function footprint({ model, threads, runs }: Plan): Promise<string> {
  const importing = 'const t = performance.now(); await import("kvchat"); console.log(performance.now() - t)';
  const imports = await repeated(runs, async () =>
    Number(capture(process.execPath, ["--input-type=module", "-e", importing])),
  );
  const chatting = `const k = require("kvchat"); k.loadEngine(${JSON.stringify(model)}, { threads: ${threads} }).then(async (engine) => {
    const chat = new k.Conversation(engine, { system: ${JSON.stringify(words(3500, 0))} });
    for (let turn = 0; turn < 7; turn++) await chat.send("Tell me more.", { maxTokens: 32 }); })`;
  const ours = await observeProcess(process.execPath, ["-e", chatting]);
  const theirs = await observeProcess(stockTool("llama-bench"), [
    "-m",
    model,
    "-t",
    String(threads),
    "-p",
    "4096",
    "-n",
    "0",
    "-r",
    "1",
    "--no-warmup",
  ]);
  return figures([
    ["Importing kvchat, ms", withSpread(imports)],
    ["Peak memory of a chat that nearly fills 4,096 tokens, MB", rounded(ours.peakMb)],
    ["Peak memory of llama-bench on 4,096 tokens, MB", rounded(theirs.peakMb)],
  ]);
}

export async function abort({ model, threads, runs }: Plan): Promise<string> {
  const engine = await loadEngine(model, { threads });
  const context = await Context.create(await Model.load(model), { threads });
  const rows = await repeated(runs, async (run) => {
    const chat = new Conversation(engine);
    const reply = chat.send(words(1800, run));
    await setTimeout(200 + 40 * run);
    const stopped = await timed(async () => {
      reply.abort();
      await reply;
      await engine.prepare(
        { system: undefined, messages: [], draft: "", owner: undefined, time: 0 },
        { signal: new AbortController().signal, background: false },
      );
    });
    // Or idle work would finish the prefill beside what is timed next.
    await chat.clear();
    const text = words(1800, 50 + run);
    const tokens = engine.tokenizer.encode(text);
    const { usage, timings } = await new Conversation(engine).send(text, { maxTokens: 1 });
    await engine.idle();
    context.remove(0);
    const whole = await timed(() =>
      repeated(Math.ceil(tokens.length / 512), (part) =>
        context.decode([{ sequence: 0, tokens: tokens.subarray(512 * part, 512 * part + 512) }]),
      ),
    );
    return [stopped, (1000 * usage.evaluatedTokens) / timings.firstTokenMs!, (1000 * tokens.length) / whole];
  });
  await Promise.all([engine.dispose(), context.dispose()]);
  const labels = [
    "From abort in an 1,800-token prefill until the engine is free, ms",
    "That prefill through `send`, tokens/s",
    "The same in whole batches of 512, tokens/s",
  ];
  return figures(labels.map((label, index) => [label, withSpread(rows.map((row) => row[index]!))]));
}

export async function idle(): Promise<string> {
  const engine = await tinyEngine({ cache: { memoryBytes: 16e6 } });
  const system = words(500, 0);
  const chats: Conversation[] = [];
  const turn = (chat: Conversation, seed: number): Promise<number> =>
    timed(() => chat.send(words(20, seed), { maxTokens: 1 }));
  const rows: string[][] = [];
  for (const count of [10, 10_000]) {
    while (chats.length < count)
      await turn(
        chats[chats.push(new Conversation(engine, { system, owner: `user ${chats.length}` })) - 1]!,
        chats.length,
      );
    const times = await repeated(600, async (index) => {
      const fork = chats.at(-1 - (index % 10))!.fork();
      return turn(fork, index);
    });
    const { heapMb } = await settledMemory();
    rows.push([
      rounded(count),
      rounded(median(times.slice(300))),
      rounded(heapMb),
      rounded(engine.stats().bytes.memory / 1e6),
    ]);
  }
  await engine.dispose();
  return table(["Idle conversations", "A turn, ms", "Heap and buffers, MB", "Of that, the RAM tier"], rows);
}

export async function snapshot({ model, threads, runs }: Plan): Promise<string> {
  const folder = scratchFolder();
  const [path, plain] = [join(folder, "chat.kvchat"), join(folder, "plain")];
  const engine = await loadEngine(model, { threads });
  const chat = new Conversation(engine, { system: words(1980, 0) });
  await chat.send("Hello", { maxTokens: 8 });
  await engine.idle();
  // This hashes the model.
  await chat.save(path);
  const bytes = await readFile(path);
  const writeAnew = async (target: string, write: () => Promise<void>): ReturnType<typeof observe> => {
    await rm(target, { force: true });
    return observe(write);
  };
  const rows = await repeated(runs, async () => {
    const saving = await writeAnew(path, () => chat.save(path));
    const writing = await writeAnew(plain, () => writeFile(plain, bytes, { flush: true }));
    const loader = await loadEngine(model, { threads });
    const restoring = await observe(() => Conversation.restore(loader, path));
    await loader.dispose();
    return [saving, writing, restoring, await observe(() => readFile(plain))];
  });
  await engine.dispose();
  const labels = ["`save`", "`writeFile` with fsync", "`restore`", "`readFile`"];
  const cells = labels.map((label, index) => [
    label,
    ...(["ms", "extraMb", "stallMs"] as const).map((key) => withSpread(rows.map((row) => row[index]![key]))),
  ]);
  return table([`${rounded(statSync(path).size / 1e6)} MB`, "ms", "Extra memory, MB", "Longest stall, ms"], cells);
}

/** Feeds the parser 8,000 tokens at 500 a second, faster than any model here decodes. */
export async function parsing({ model }: Plan): Promise<string> {
  const source = readFileSync(join(llamaCppModels, "templates/Qwen-Qwen3-0.6B.jinja"), "utf8");
  const template = await ChatTemplate.load(await SourceModel.load(model, { vocabularyOnly: true }), source);
  const tools = [{ type: "function", function: { ...tool({ name: "find" }), run: undefined } }];
  const parser = new ReplyParser(await template.render({ messages: [{ role: "user", content: "x" }], tools, time: 0 }));
  const pieces = ["<think>", ...words(4000, 1).split(/(?= )/), "</think>", ...words(4000, 2).split(/(?= )/)];
  let busy = 0;
  const elapsed = await timed(async () => {
    for (const piece of pieces) {
      busy += await timed(() => parser.push(piece));
      await setTimeout(2);
    }
  });
  return figures([
    [
      "Parsing a streamed reply of 8,000 tokens, share of the time",
      `${rounded((100 * busy) / elapsed)}% at ${rounded((1000 * pieces.length) / elapsed)} tokens/s`,
    ],
  ]);
}
