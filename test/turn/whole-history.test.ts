import { readdirSync } from "node:fs";
import { expect, onTestFinished, test, vi } from "vitest";
import { Conversation, recall, summarize, truncateHead } from "../../src";
import { scriptedEngine } from "../../src/testing";
import { complete } from "../../src/turn/whole-history/complete";
import { expectColdEqual, MEMORY_KINDS, short, temporaryFolder, tinyEngine, watchDecodes } from "../support/engines";
import { words } from "../support/random";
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
    const { send } = client({ window });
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
  const engine = scriptedEngine(["a", "b", "c"]);
  const { send } = client({ window: truncateHead({ maxAgeMs: 60_000 }) });
  await send(engine, "old");
  vi.advanceTimersByTime(50_000);
  expect((await send(engine, "newer")).window.omitted).toBe(0);
  vi.advanceTimersByTime(20_000);
  expect((await send(engine, "now")).window.omitted).toBe(2);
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
  expect(readdirSync(dir, { recursive: true }).length).toSatisfy((count) => count > 10 && count < 30);
});
