import { readdirSync } from "node:fs";
import { expect, onTestFinished, test, vi } from "vitest";
import { Conversation, recall, summarize, truncateHead } from "../../src";
import { scriptedEngine } from "../../src/testing";
import { complete } from "../../src/turn/whole-history/complete";
import { expectColdEqual, MEMORY_KINDS, short, temporaryFolder, tinyEngine, watchDecodes } from "../support/engines";
import { words } from "../support/random";
import { filesUnder } from "../support/remains";
import { scriptedModel } from "../support/scripted-model";

const system = "Be brief.";

/** Keeps only text, as a client of the server does. */
function client(options = {}, alter = (text) => text) {
  const messages = [{ role: "system", content: system }];
  const send = async (engine, content, more = {}) => {
    messages.push({ role: "user", content });
    const reply = await complete(engine, { ...short, ...options, ...more, messages: structuredClone(messages) });
    messages.push({ role: "assistant", content: alter(reply.text) });
    return reply;
  };
  return { messages, send };
}

const shown = (watch, engine) => engine.tokenizer.decode(watch.draws.at(-1).tokens);
const held = ({ usage }) => usage.promptTokens + usage.generatedTokens - 1;

test.each([
  ["truncateHead", () => truncateHead()],
  ["maxMessages", () => truncateHead({ maxMessages: 9 })],
  ["shift", () => truncateHead({ kv: "shift" })],
  ["summarize", () => summarize({ maxTokens: 12 })],
  ["recall", () => recall()],
])("under %s, a whole history gets the prompts and the reuse that a Conversation gets", async (_name, policy) => {
  const run = async (sender) => {
    const engine = await tinyEngine({ contextSize: 400 });
    const send = sender(engine, policy());
    const turns = [];
    for (let turn = 0; turn < 30; turn++) {
      const { usage, window, text } = await send(`item${turn % 17} ${words(14, turn)}`);
      turns.push({ usage, text, omitted: window.omitted, left: window.left.length, recalled: window.recalled.length });
      // Pauses in the first half only, so that both ways of moving the window are met.
      if (turn < 15) await engine.idle();
    }
    return turns;
  };
  const expected = await run((engine, window) => {
    const chat = new Conversation(engine, { system, window });
    return (text) => chat.send(text, short);
  });
  const turns = await run((engine, window) => {
    const { send } = client({ window, owner: "u" });
    return (text) => send(engine, text);
  });
  expect(turns.slice(0, 15)).toEqual(expected.slice(0, 15));
  expect(turns.map(({ omitted }) => omitted)).toEqual(expected.map(({ omitted }) => omitted));
  expect(turns.at(-1).omitted).toBeGreaterThan(30);
  expect(turns.filter(({ left }) => left > 0).length).toBeLessThan(15);
});

test("a client that alters every reply still keeps its window, and pays only from the reply on", async () => {
  const engine = await tinyEngine({ contextSize: 512 });
  const { send } = client({ window: truncateHead() }, (text) => `Bot: ${text}`);
  const replies = [];
  for (let turn = 0; turn < 40; turn++) replies.push(await send(engine, words(14, turn)));
  expect(replies.at(-1).window.omitted).toBeGreaterThan(40);
  expect(replies.filter(({ usage }) => usage.evaluatedTokens > 70).length).toBeLessThan(12);
});

test.each([
  [
    "decorates its latest question",
    (messages) => messages.with(-1, { role: "user", content: `See: ${messages.at(-1).content}` }),
  ],
  ["ends with a reminder that it does not keep", (messages) => [...messages, { role: "system", content: "Be kind." }]],
  ["alters every reply", (messages) => messages.map((each) => ({ ...each, content: `> ${each.content}` }))],
])("a client that %s is summarised once, even across restarts", async (_name, alter) => {
  const write = vi.fn(() => "the gist");
  const [options, window] = [
    { contextSize: 512, cache: { dir: temporaryFolder() } },
    summarize({ write, maxTokens: 8 }),
  ];
  const messages = [];
  for (let round = 0; round < 4; round++) {
    const engine = await tinyEngine(options);
    for (let turn = 0; turn < 8; turn++) {
      messages.push({ role: "user", content: words(20, messages.length) });
      const { text } = await complete(engine, { ...short, window, messages: alter(messages) });
      messages.push({ role: "assistant", content: text });
      await engine.idle();
    }
    await engine.dispose();
  }
  const summarised = write.mock.calls.reduce((sum, [request]) => sum + request.messages.length, 0);
  expect(summarised).toSatisfy((count) => count > 30 && count < 64);
});

test("questions on one history share its cells and its index, but not each other's windows", async () => {
  const engine = await tinyEngine({ contextSize: 512 });
  const earlier = Array.from({ length: 10 }, (_, n) => ({ role: n % 2 ? "assistant" : "user", content: words(20, n) }));
  const ask = (window, first, last) =>
    complete(engine, {
      ...short,
      window,
      messages: [{ role: "system", content: first }, ...earlier, { role: "user", content: last }],
    });
  const shift = truncateHead({ kv: "shift" });
  expect((await ask(shift, words(300, 1), "one")).window.omitted).toBeGreaterThan(0);
  expect((await ask(shift, system, "one")).window.omitted).toBe(0);
  expect((await ask(shift, system, "two")).usage.evaluatedTokens).toBeLessThan(12);

  const memos = new Set();
  const indexing = { select: ({ memo }) => memos.add(memo.set("index", 1)) && { start: 4 } };
  for (const question of ["one", "two", "three"]) await ask(indexing, system, question);
  expect(memos.size).toBe(1);
});

test("instructions that come with every turn leave with it; the first and the latest stay", async () => {
  const engine = scriptedEngine(["ok"], { contextSize: 200 });
  const turn = (n) => ["system", "user", "assistant"].map((role) => ({ role, content: `${role} ${n} ${words(4, n)}` }));
  const messages = [{ role: "system", content: system }, ...Array.from({ length: 40 }, (_, n) => turn(n)).flat()].slice(
    0,
    -1,
  );
  await complete(engine, { messages, window: truncateHead() });
  const seen = engine.requests[0].messages.map(({ content }) => content.split(" ", 2).join(" "));
  expect([seen[0], seen.includes("system 1"), seen.at(-2)]).toEqual(["system 0", false, "system 39"]);
});

test("one huge request does not make the engine forget other chats", async () => {
  const write = vi.fn(() => "gist");
  const engine = scriptedEngine(["a", "b", "c"], { contextSize: 200 });
  const history = (length) =>
    Array.from({ length }, (_, n) => ({ role: n % 2 ? "assistant" : "user", content: `m ${n}` }));
  const ask = () => complete(engine, { messages: history(81), owner: "a", window: summarize({ write }) });
  await ask();
  await complete(engine, { messages: history(45_001), owner: "b", window: truncateHead() });
  await ask();
  expect(write).toHaveBeenCalledTimes(1);
});

test("a hybrid model's earlier checkpoints do not pile up on disk", async () => {
  const dir = temporaryFolder();
  const engine = await tinyEngine({ contextSize: 4096, cache: { dir } }, { architecture: "qwen35" });
  const { send } = client();
  for (let turn = 0; turn < 45; turn++) await send(engine, words(60, turn)).then(() => engine.idle());
  const names = readdirSync(dir, { recursive: true });
  expect(names.filter((name) => /-([1-9]\d*)-\1-/.test(name)).length).toBeLessThan(20);
  expect(names.filter((name) => name.includes("-note-")).length).toBeLessThan(35);
});

test("a retry starts from its own turn's window, and another owner from nothing", async () => {
  const write = vi.fn(({ messages }) => `${messages.length} left`);
  const engine = scriptedEngine(Array(20).fill("ok"), { contextSize: 200 });
  const messages = Array.from({ length: 41 }, (_, n) => ({ role: n % 2 ? "assistant" : "user", content: words(8, n) }));
  const ask = (owner) => complete(engine, { messages, owner, window: summarize({ write }) });
  const [first, again] = [await ask("a"), await ask("a")];
  expect([again.window.omitted, write.mock.calls.length]).toEqual([first.window.omitted, 1]);
  await ask("b");
  expect(write).toHaveBeenCalledTimes(2);
});

test("messages age from when they were first seen", async () => {
  vi.useFakeTimers({ toFake: ["Date"] });
  onTestFinished(() => vi.useRealTimers());
  const engine = scriptedEngine(["a", "b", "c", "a", "b"]);
  const { send } = client({ window: truncateHead({ maxAgeMs: 60_000 }) });
  await send(engine, "old");
  vi.advanceTimersByTime(50_000);
  expect((await send(engine, "newer")).window.omitted).toBe(0);
  vi.advanceTimersByTime(20_000);
  expect((await send(engine, "now")).window.omitted).toBe(2);
  const twin = client({ window: truncateHead({ maxAgeMs: 60_000 }) });
  await twin.send(engine, "old");
  expect((await twin.send(engine, "again")).window.omitted).toBe(0);
});

test.each([
  ["short", "Hi"],
  ["long", words(120, 7)],
])("chats with the same %s opening are all warm after a restart", async (_name, opening) => {
  const options = { chatTemplate: "chatml", cache: { dir: temporaryFolder() } };
  const { engine, say } = await scriptedModel(options);
  const chats = [client(), client(), client()];
  const last = [];
  for (const chat of chats) {
    say([..."Hello!"]);
    await chat.send(engine, opening);
  }
  for (let turn = 0; turn < 2; turn++) {
    for (const [index, chat] of chats.entries()) last[index] = await chat.send(engine, words(40, 3 * turn + index));
  }
  await engine.dispose();
  const restarted = await tinyEngine(options);
  for (const [index, chat] of chats.entries())
    expect((await chat.send(restarted, "And?")).usage.cachedTokens).toBeGreaterThanOrEqual(held(last[index]));
});

test.each(MEMORY_KINDS)(
  "past the window, %s memory (%s) resumes warm in each new process",
  async (_kind, architecture) => {
    const write = vi.fn(() => "the gist");
    const options = { contextSize: 400, cache: { dir: temporaryFolder() } };
    const { send } = client({ window: summarize({ write, maxTokens: 8 }) });
    const watch = watchDecodes();
    let omitted = 0;
    for (let turn = 0; turn < 16; turn++) {
      const engine = await tinyEngine(options, { architecture });
      const reply = await send(engine, words(20, turn));
      if (turn > 0) expect(reply.usage.evaluatedTokens).toBeLessThan(40);
      omitted = reply.window.omitted;
      if (omitted > 0) expect(shown(watch, engine)).toContain("the gist");
      await engine.idle();
      await engine.dispose();
    }
    const summarised = write.mock.calls.reduce((sum, [{ messages }]) => sum + messages.length, 0);
    expect(omitted).toBeGreaterThan(10);
    expect(summarised).toBeLessThan(32);
    await expectColdEqual((await tinyEngine({}, { architecture })).model, watch.draws.slice(-12));
  },
);

test("a history that was never seen here is read from the disk the second time, beside a warm system prompt", async () => {
  const options = { cache: { dir: temporaryFolder() } };
  const examples = Array.from({ length: 8 }, (_, n) => ({ role: n % 2 ? "assistant" : "user", content: words(40, n) }));
  const ask = (engine, earlier, content) =>
    complete(engine, {
      ...short,
      messages: [{ role: "system", content: system }, ...earlier, { role: "user", content }],
    });
  const first = await tinyEngine(options);
  await ask(first, examples, "one");
  await first.dispose();
  const second = await tinyEngine(options);
  await ask(second, [], "hello");
  expect((await ask(second, examples, "two")).usage.evaluatedTokens).toBeLessThan(12);
});

test("a shared folder keeps only a share of the budget for other chats", async () => {
  const dir = temporaryFolder();
  const engine = await tinyEngine({ cache: { dir, diskBytes: 2e6 } });
  const opening = [
    { role: "user", content: words(100, 0) },
    { role: "assistant", content: "Read." },
  ];
  for (let seed = 1; seed <= 40; seed++) {
    await complete(engine, { ...short, messages: [...opening, { role: "user", content: words(200, seed) }] });
    await engine.idle();
  }
  expect(engine.stats().blobs.writtenBytes).toBeGreaterThan(4e6);
  expect(filesUnder(dir).filter((path) => !/-(links|member)-/.test(path)).length).toSatisfy(
    (count) => count > 10 && count < 30,
  );
});
