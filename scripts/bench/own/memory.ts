import { statSync } from "node:fs";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { Conversation, fileStore, loadEngine } from "kvchat";
import { seeded, words } from "../../../test/support/random";
import { randomModel } from "../../../test/support/random-model";
import type { Plan } from "../compare";
import { repeated, rounded, table, withSpread } from "../statistics";
import { observeProcess, scratchFolder, settledMemory } from "./probes";

/** Long enough for the engine to give back what it has freed. */
const QUIET_MS = 3000;
const SHORT = { maxTokens: 8 };

/** The peak memory of whole processes with default options, beyond the model's file and the chat's KV state. */
export async function resuming({ model, threads, runs }: Plan): Promise<string> {
  const folder = scratchFolder();
  const paths = { dir: join(folder, "kv"), chats: join(folder, "chats"), snapshot: join(folder, "chat.kvchat") };
  const engine = await loadEngine(model, { threads, cache: { dir: paths.dir } });
  const chat = await Conversation.create(engine, { store: fileStore(paths.chats), id: "c", system: words(2350, 0) });
  await chat.send("Hello", SHORT);
  await chat.save(paths.snapshot);
  await engine.idle();
  await engine.dispose();
  const [modelMb, stateMb] = [statSync(model).size / 1e6, statSync(paths.snapshot).size / 1e6];

  const text = JSON.stringify;
  const script = (options: object, opening: string, cachedAtLeast: number): string => `const k = require("kvchat");
    k.loadEngine(${text(model)}, ${text({ threads, ...options })}).then(async (engine) => {
      const { usage } = await (await ${opening}).send("Go on.", ${text(SHORT)});
      await engine.idle();
      process.exitCode = usage.cachedTokens >= ${cachedAtLeast} ? 0 : 1; })`;
  const opened = `k.Conversation.open(engine, { store: k.fileStore(${text(paths.chats)}), id: "c" })`;
  const cases: [string, string, number][] = [
    ["A short chat, default window", script({}, "new k.Conversation(engine)", 0), 0],
    [
      "A short chat, window and pool of 4,096",
      script({ contextSize: 4096, poolSize: 4096 }, "new k.Conversation(engine)", 0),
      0,
    ],
    ["Resuming from a snapshot", script({}, `k.Conversation.restore(engine, ${text(paths.snapshot)})`, 2350), stateMb],
    ["Resuming from `cache.dir`", script({ cache: { dir: paths.dir } }, opened, 2350), stateMb],
  ];
  const rounds = await repeated(runs, () =>
    repeated(cases.length, (index) => observeProcess(process.execPath, ["-e", cases[index]![1]])),
  );
  const rows = cases.map(([name, , usedMb], index) => [
    name,
    withSpread(rounds.map((round) => round[index]!.peakMb - modelMb - usedMb)),
    withSpread(rounds.map((round) => round[index]!.ms)),
  ]);
  return table(
    [`${runs} runs, ${rounded(stateMb)} MB of state`, "Peak beyond weights and KV, MB", "Whole process, ms"],
    rows,
  );
}

/** Chats come and go under default budgets, on a model that is quick to run and has a 4B's state for each token. */
export async function plateau({ threads }: Plan): Promise<string> {
  const shape = { width: 64, layers: 36, heads: 8, kvHeads: 8, headSize: 128, feedForward: 64 };
  const folder = scratchFolder();
  const model = await randomModel({ wholeWords: true, quantization: "Q8_0", shape });
  const engine = await loadEngine(model, { threads, cache: { dir: join(folder, "kv") } });
  const store = fileStore(join(folder, "chats"));
  const random = seeded(1);
  const below = (limit: number): number => Math.floor(random() * limit);
  const start = (): Promise<Conversation> => Conversation.create(engine, { store, system: words(400, below(1e6)) });
  const chats = await repeated(40, start);
  const row = async (name: string): Promise<string[]> => {
    const busy = process.memoryUsage.rss();
    await settledMemory();
    await setTimeout(QUIET_MS);
    const { bytes, blobs } = engine.stats();
    const resident = process.memoryUsage.rss();
    const all = [busy, resident, bytes.live, bytes.memory, resident - bytes.live - bytes.memory, blobs!.writtenBytes];
    return [name, ...all.map((each) => rounded(each / 1e6))];
  };
  const rows = await repeated(6, async (stage) => {
    await repeated(50, async () => {
      const slot = below(chats.length);
      if (below(8) === 0) chats[slot] = await start();
      await chats[slot]!.send(words(20 + below(80), below(1e6)), SHORT);
    });
    await engine.idle();
    return row(String(50 * (stage + 1)));
  });
  for (const { id } of (await store.list({ limit: 1000 })).conversations)
    await Conversation.delete(engine, { store, id });
  rows.push(await row("All deleted"));
  await engine.dispose();
  return table(
    ["Turns", "Resident, MB", "After a pause", "Live cells", "RAM tier", "All else", "Written to disk"],
    rows,
  );
}
