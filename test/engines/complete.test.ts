import { readdirSync } from "node:fs";
import { expect, test, vi } from "vitest";
import { Conversation } from "../../src";
import { RamTier } from "../../src/kv/ram-tier";
import { defaultThreads } from "../../src/llama";
import { expectColdEqual, failsWith, MEMORY_KINDS, short, tinyEngine, watchDecodes } from "../support/engines";
import { words } from "../support/random";

const prompt = words(80, 1);

test.each(MEMORY_KINDS)(
  "on %s memory (%s), a text goes on from its owner's earlier tokens, and from nobody else's",
  async (_kind, architecture) => {
    const engine = await tinyEngine({}, { architecture, wholeWords: true });
    const watch = watchDecodes();
    const reply = engine.complete(prompt, { ...short, owner: "a" });
    let streamed = "";
    for await (const text of reply) streamed += text;
    const { text, usage, stopReason } = await reply;
    expect([streamed, stopReason, engine.tokenizer.decode(watch.draws[0].tokens, true)]).toEqual([
      text,
      "maxTokens",
      prompt,
    ]);
    const cachedFor = async (owner) => (await engine.complete(prompt, { ...short, owner })).usage.cachedTokens;
    expect([
      await cachedFor("a"),
      await cachedFor("b"),
      await cachedFor(undefined),
      await cachedFor(undefined),
    ]).toEqual([usage.promptTokens - 1, 0, 0, 0]);
    await expectColdEqual(engine.model, watch.draws);
  },
);

test("control tokens are text unless asked for, and bad prompts are refused", async () => {
  const engine = await tinyEngine({ contextSize: 64 });
  const lengthOf = async (parseSpecial) =>
    (await engine.complete("<|im_start|>", { maxTokens: 1, parseSpecial })).usage.promptTokens;
  expect([await lengthOf(true), (await lengthOf(undefined)) > 3]).toEqual([1, true]);
  expect((await engine.complete("a", { grammar: 'root ::= "bcd"', stop: "c" })).stopString).toBe("c");
  await expect(engine.complete(words(100_000, 1))).rejects.toEqual(failsWith("CONTEXT_OVERFLOW", /at least/));
  await expect(engine.complete("")).rejects.toEqual(failsWith("INVALID_ARGUMENT", /some text/));
  await expect(engine.complete(Int32Array.of(1e6))).rejects.toEqual(failsWith("INVALID_ARGUMENT", /tokens from 0/));
  await expect(engine.complete("a", { schema: {} })).rejects.toEqual(failsWith("INVALID_ARGUMENT", /"schema"/));
});

test.runIf(process.platform === "linux")("engines with default threads compute on one pool", async () => {
  const threadCount = () => readdirSync("/proc/self/task").length;
  const added = async (threads) => {
    const before = threadCount();
    return [await tinyEngine({ threads }), threadCount() - before];
  };
  const [[first], [second, sharing], [, alone]] = [
    await added(undefined),
    await added(undefined),
    await added(defaultThreads()),
  ];
  expect(alone - sharing).toBe(defaultThreads() - 1);
  const replies = await Promise.all([first, second].map((engine) => new Conversation(engine).send(prompt, short)));
  expect(replies[0].text).toBe(replies[1].text);
});

test("engines divide the default budget for the RAM tier, and one that is disposed gives its share back", async () => {
  const budgets = vi.spyOn(RamTier.prototype, "budget", "set");
  await tinyEngine();
  const [[whole]] = budgets.mock.calls.splice(0);
  await tinyEngine({ cache: { memoryBytes: 1 } });
  await (await tinyEngine()).dispose();
  expect(budgets.mock.calls.flat()).toEqual([Math.floor(whole / 2), Math.floor(whole / 2), whole]);
  budgets.mockRestore();
});
