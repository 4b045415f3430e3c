import { expect, test } from "vitest";
import { Conversation } from "../../src";
import { failsWith, short, tinyEngine } from "../support/engines";
import { runNode, runScript } from "../support/processes";
import { randomModel } from "../support/random-model";

const clean = { stderr: "", status: 0, signal: null };
const endless = "{ maxTokens: 30000, logitBias: { 2048: -Infinity } }";
const opening = async () =>
  `const engine = await kvchat.loadEngine(${JSON.stringify(await randomModel())}, { contextSize: 32000 });
   const chat = new kvchat.Conversation(engine);`;

test("dispose fails running and queued turns, keeps the history, and is final", async () => {
  const engine = await tinyEngine({ parallel: 1 });
  const chat = new Conversation(engine);
  await chat.send("first", short);
  const replies = [chat, chat, new Conversation(engine)].map((each) => each.send("go", { ...short, maxTokens: 900 }));
  const outcomes = Promise.allSettled(replies);
  await replies[0][Symbol.asyncIterator]().next();
  await Promise.all([engine.dispose(), engine[Symbol.asyncDispose]()]);
  expect((await outcomes).map(({ reason }) => reason?.code)).toEqual(["DISPOSED", "DISPOSED", "DISPOSED"]);
  expect(chat.messages).toHaveLength(2);
  await expect(chat.send("again")).rejects.toEqual(failsWith("DISPOSED"));
  await engine.idle();
});

test.each([
  ["dispose straight after a reply", "await chat.send('hi', { maxTokens: 3 }); await engine.dispose();"],
  ["exit without dispose", "await chat.send('hi', { maxTokens: 3 });"],
  [
    "process.exit in mid-decode",
    `for await (const _ of chat.send('hi', ${endless})) setTimeout(() => process.exit(), 20);`,
  ],
  ["process.exit in mid-prefill", "chat.send('word '.repeat(20000)); setTimeout(() => process.exit(), 100);"],
  [
    "waiting for idle work",
    "await chat.send('hi', { maxTokens: 3 }); process.exitCode = 1; await engine.idle(); process.exitCode = 0;",
  ],
])("%s ends cleanly", async (_name, body) => {
  expect(await runScript(`${await opening()} ${body}`)).toMatchObject(clean);
});

test("idle work does not keep the process alive", async () => {
  const { stdout } = await runScript(`${await opening()}
    const request = { system: "word ".repeat(20000), messages: [], draft: "", time: 0 };
    engine.prepare(request, { signal: new AbortController().signal, background: true }).then(() => console.log("finished"));
    process.on("exit", () => console.log("exited"));`);
  expect(stdout).toBe("exited\n");
});

test("workers can be terminated while they load, prefill or decode", async () => {
  const work = `const kvchat = require("kvchat"); (async () => { ${await opening()}
    await Promise.all([chat.send("hi", ${endless}), new kvchat.Conversation(engine).send("word ".repeat(9000))]); })()`;
  const result = await runScript(`const { Worker } = require("node:worker_threads");
    for (let delay = 20; delay < 300; delay += 9) {
      const worker = new Worker(${JSON.stringify(work)}, { eval: true });
      await require("node:timers/promises").setTimeout(delay);
      await worker.terminate();
    }
    ${await opening()} console.log((await chat.send("hi", { maxTokens: 1 })).usage.evaluatedTokens > 0);`);
  expect(result).toEqual({ ...clean, stdout: "true\n" });
});

test("importing loads neither the addon nor a dependency, from CommonJS or as a module", async () => {
  const { stdout } = await runScript(
    "console.log(Object.keys(require.cache).filter((file) => /node_modules|\\.node$/.test(file)))",
  );
  expect(stdout).toBe("[]\n");
  const source =
    'import { loadEngine } from "kvchat"; import { Model } from "kvchat/native"; console.log(typeof loadEngine, typeof Model)';
  expect((await runNode(["--input-type=module", "-e", source])).stdout).toBe("function function\n");
});
