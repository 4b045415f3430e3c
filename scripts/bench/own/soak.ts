import { readdirSync } from "node:fs";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { Conversation, fileStore } from "kvchat";
import OpenAI from "openai";
import { startOnLoopback } from "../../../test/support/llama-server";
import { seeded, words } from "../../../test/support/random";
import { randomModel } from "../../../test/support/random-model";
import { root } from "../../shell";
import { repeated, rounded, table } from "../statistics";
import { scratchFolder, settledMemory, tinyEngine } from "./probes";

/** 10,000 mixed turns on the tiny model, in conversations that come and go. Linux only. */
export async function soak(): Promise<string> {
  const folder = scratchFolder();
  const engine = await tinyEngine({
    contextSize: 512,
    cache: { memoryBytes: 8e6, dir: join(folder, "kv"), diskBytes: 32e6 },
  });
  const store = fileStore(join(folder, "chats"));
  const random = seeded(1);
  const below = (limit: number): number => Math.floor(random() * limit);
  const start = (): Promise<Conversation> =>
    Conversation.create(engine, { store, system: words(50, below(3)), owner: `user ${below(5)}` });
  const chats = await repeated(8, start);
  const options = { maxTokens: 8 };
  const turn = async (chat: Conversation, slot: number): Promise<unknown> => {
    const text = words(5 + below(40), below(1e6));
    const question = chat.messages.at(-2);
    const actions = [
      () => chat.send(text, options),
      () => chat.send(text, { ...options, schema: { type: "boolean" } }),
      () => chat.send(text, { ...options, signal: AbortSignal.timeout(below(3)) }),
      () => chat.prefill(text).then(() => chat.send(text, options)),
      () => chat.fork().send(text, options),
      () => (question ? chat.edit(question.id, text, options) : chat.send(text, options)),
      () =>
        chat
          .save(join(folder, `${slot}`))
          .then(async () => (await Conversation.restore(engine, join(folder, `${slot}`))).send(text, options)),
    ];
    await actions[below(actions.length)]!();
    if (chat.messages.length < 30) return;
    await Conversation.delete(engine, { store, id: chat.id, owner: chat.owner });
    chats[slot] = await start();
  };
  const rows = await repeated(5, async (stage) => {
    await repeated(250, () => Promise.all(chats.map(turn)));
    await engine.idle();
    const { heapMb, rssMb } = await settledMemory();
    return [
      2000 * (stage + 1),
      heapMb,
      rssMb,
      readdirSync("/proc/self/fd").length,
      readdirSync("/proc/self/task").length,
    ].map(rounded);
  });
  await engine.dispose();
  return table(["Turns", "Heap and buffers, MB", "Resident, MB", "Open files", "Threads"], rows);
}

/** 64 clients on loopback for 5 minutes. A grammar makes each reply spell its own client's marker. */
export async function load(): Promise<string> {
  const flags = [
    "--model",
    await randomModel(),
    "--threads=1",
    "--parallel=8",
    "--max-queue=48",
    "--context-size=512",
    "--cache-memory=32000000",
  ];
  const { url, child } = await startOnLoopback(process.execPath, [
    join(root, "dist/src/cli/main.js"),
    "serve",
    ...flags,
  ]);
  const client = new OpenAI({ baseURL: `${url}/v1`, apiKey: "none", maxRetries: 0 });
  const counts = { replies: 0, disconnects: 0, "429s": 0, "other errors": 0, crossed: 0 };
  let running = true;
  const talk = async (_: unknown, user: number): Promise<void> => {
    const random = seeded(user);
    for (
      let messages: OpenAI.ChatCompletionMessageParam[] = [];
      running;
      messages = messages.length < 8 ? messages : []
    ) {
      const expected = `client ${user} says ${words(4, random() * 1e6)}`;
      const asked = [...messages, { role: "user" as const, content: expected }];
      const leaves = random() < 0.15;
      const signal = leaves ? AbortSignal.timeout(Math.floor(random() * 200)) : undefined;
      try {
        let text = "";
        const body = { model: "m", messages: asked, stream: true as const, grammar: `root ::= "${expected}"` };
        for await (const { choices } of await client.chat.completions.create(body, { signal }))
          text += choices[0]?.delta.content ?? "";
        counts[
          !expected.startsWith(text) || (text !== expected && !signal?.aborted)
            ? "crossed"
            : signal?.aborted
              ? "disconnects"
              : "replies"
        ]++;
        messages = [...asked, { role: "assistant", content: text }];
      } catch (error) {
        counts[
          signal?.aborted ? "disconnects" : (error as { status?: number }).status === 429 ? "429s" : "other errors"
        ]++;
        await setTimeout(100);
      }
    }
  };
  const clients = Array.from({ length: 64 }, talk);
  const rows = await repeated(5, async (minute) => {
    await setTimeout(60_000);
    const resident = Number(/^kvchat_resident_bytes (\d+)/m.exec(await (await fetch(`${url}/metrics`)).text())![1]);
    return [minute + 1, ...Object.values(counts), resident / 1e6].map(rounded);
  });
  running = false;
  await Promise.all(clients);
  child.kill();
  return table(["Minute", ...Object.keys(counts), "resident, MB"], rows);
}
