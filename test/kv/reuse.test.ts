import { describe, expect, test } from "vitest";
import { Conversation } from "../../src";
import {
  coldEvaluator,
  expectColdEqual,
  MEMORY_KINDS,
  maxDifference,
  short,
  TOLERANCE,
  tinyEngine,
  watchDecodes,
} from "../support/engines";
import { words } from "../support/random";
import { randomAdapter } from "../support/random-model";

const system = words(150, 0);
const length = ({ usage }) => usage.promptTokens + usage.generatedTokens;
/** "\n", "<|im_start|>assistant\n" and the like. */
const TEMPLATE_TOKENS = 16;

describe.each(MEMORY_KINDS)("%s memory (%s)", (kind, architecture) => {
  const open = (options = {}) => tinyEngine(options, { architecture });

  test("over 20 turns, each evaluates only its new tokens and has the logits of a cold evaluation", async () => {
    const engine = await open({ contextSize: 2048 });
    const watch = watchDecodes();
    const chat = new Conversation(engine, { system });
    let previous = await chat.send(words(10, 1), short);
    for (let turn = 2; turn <= 20; turn++) {
      watch.batches = [];
      const reply = await chat.send(words(10, turn), short);
      const { promptTokens, cachedTokens, evaluatedTokens, generatedTokens } = reply.usage;
      // The last token of a reply cut by maxTokens was sampled but never evaluated.
      expect(cachedTokens).toBe(length(previous) - 1);
      expect(evaluatedTokens).toBe(promptTokens - cachedTokens);
      expect(watch.batches.flat().reduce((a, b) => a + b)).toBe(evaluatedTokens + generatedTokens - 1);
      previous = reply;
    }
    await expectColdEqual(
      engine.model,
      watch.draws.filter((_, index) => index % 6 === 0),
    );

    const { tokens, logits } = watch.draws.at(-1);
    const cold = await coldEvaluator(engine.model);
    expect(maxDifference(logits, await cold(tokens.with(-20, 999)))).toBeGreaterThan(Math.min(TOLERANCE, 0.015));
  });

  test("idle work leaves the next turn only its own text, and a draft less", async () => {
    const engine = await tinyEngine({}, { architecture, wholeWords: true });
    const watch = watchDecodes();
    const chat = new Conversation(engine, { system });
    const first = await chat.send("hello", short);
    await engine.idle();
    const header = await engine.countTokens("\nuser\n");
    expect((await chat.send("the water", short)).usage.cachedTokens).toBe(length(first) + header + 2);

    const draft = words(30, 5);
    await chat.prefill(`${draft} mistake`);
    for (let end = draft.length - 8; end <= draft.length; end++) await chat.prefill(draft.slice(0, end));
    expect((await chat.send(draft, short)).usage.evaluatedTokens).toBeLessThan(10);
    await expectColdEqual(engine.model, watch.draws);
  });

  test("an edit and a regeneration far back resume from their own turn", async () => {
    const engine = await open();
    const watch = watchDecodes();
    const chat = new Conversation(engine, { system });
    const replies = [];
    for (let turn = 0; turn < 5; turn++) {
      replies.push(await chat.send(words(40, turn + 1), short));
      await engine.idle();
    }
    expect((await chat.regenerate(short)).usage.cachedTokens).toBeGreaterThanOrEqual(length(replies[3]) - 1);
    const edited = await chat.edit(chat.messages[2].id, "something else", short);
    expect(edited.usage.cachedTokens).toBeGreaterThanOrEqual(length(replies[0]));
    await chat.checkout(replies[4].message.id);
    expect((await chat.send("back", short)).usage.cachedTokens).toBeGreaterThanOrEqual(length(replies[4]));
    await expectColdEqual(engine.model, watch.draws.slice(-18));
  });

  test("a crowd over two sequences never evaluates a token twice", async () => {
    const engine = await open({ parallel: 2 });
    const watch = watchDecodes();
    const chats = [1, 2, 3, 4, 5].map((seed) => new Conversation(engine, { system: words(300, seed) }));
    const last = [];
    for (const index of [0, 1, 2, 3, 4, 2, 0, 4, 1, 3, 0, 2]) {
      const reply = await chats[index].send(words(8, index), short);
      if (last[index]) expect(reply.usage.cachedTokens).toBeGreaterThanOrEqual(length(last[index]) - 1);
      last[index] = reply;
    }
    expect(engine.stats().hits.memory).toBeGreaterThanOrEqual(5);
    await expectColdEqual(engine.model, watch.draws.slice(-24));
  });

  test("a shared system prompt is evaluated once, though its users arrive together", async () => {
    const engine = await open();
    const watch = watchDecodes();
    const start = (owner) => new Conversation(engine, { system, owner }).send(`${owner} here`, short);
    const replies = await Promise.all(["a", "b", "c", "d", "e", "f"].map(start));
    expect(replies.filter(({ usage }) => usage.evaluatedTokens > TEMPLATE_TOKENS)).toHaveLength(1);
    await expectColdEqual(engine.model, watch.draws);
  });

  test("owners share a system prompt only when it is identical, and nothing after it", async () => {
    const engine = await open({ parallel: 2 });
    const secret = words(60, 9);
    const cached = async (owner, text, prompt = system) =>
      (await new Conversation(engine, { system: prompt, owner }).send(text, short)).usage.cachedTokens;
    await cached("alice", secret);
    const [guess, miss] = [await cached("bob", secret), await cached("carol", "unrelated")];
    expect(guess).toBe(miss);
    expect(await cached(undefined, secret)).toBe(miss);
    expect(await cached("dave", "hi", `${system} and more`)).toBe(0);
    expect(await cached("alice", secret)).toBeGreaterThan(miss + 50);
  });

  test("a thinking template that re-renders the last turn is warm again after idle work", async () => {
    const chatTemplate =
      "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}" +
      "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n\n</think>\n\n{% endif %}";
    const engine = await open({ chatTemplate });
    const chat = new Conversation(engine, { system });
    await chat.send("one", { ...short, maxTokens: 40 });
    await engine.idle();
    expect((await chat.send("two", short)).usage.evaluatedTokens).toBeLessThan(TEMPLATE_TOKENS);
  });

  test("200 turns stay within the byte budget", async () => {
    const memoryBytes = 3e6;
    const engine = await open({ contextSize: 1024, parallel: 1, cache: { memoryBytes } });
    const chats = [new Conversation(engine, { system }), new Conversation(engine, { system })];
    for (let turn = 0; turn < 200; turn++) {
      await chats[turn % 2].send(words(10, turn), short);
      expect(engine.stats().bytes.memory).toBeLessThanOrEqual(memoryBytes);
    }
    expect(engine.stats().bytes.memory).toBeGreaterThan(memoryBytes / 4);
    expect(engine.stats().hits.memory).toBeGreaterThan(150);
  });

  test("with no RAM tier, turns are still right", async () => {
    const engine = await open({ parallel: 1, cache: { memoryBytes: 0 } });
    const watch = watchDecodes();
    const chats = [1, 2].map((seed) => new Conversation(engine, { system: words(50, seed) }));
    for (const index of [0, 1, 0]) await chats[index].send("hello", short);
    await chats[0].regenerate(short);
    expect(engine.stats().bytes.memory).toBe(0);
    await expectColdEqual(engine.model, watch.draws);
  });

  test.runIf(kind === "dense")("forks and a shared system prompt are held once, live and in RAM", async () => {
    const engine = await open({ parallel: 4 });
    const chat = new Conversation(engine, { system: words(600, 0) });
    await chat.send("hello", short);
    const alone = engine.stats().bytes.live;
    await Promise.all(["a", "b", "c"].map((text) => chat.fork().send(text, short)));
    expect(engine.stats().bytes).toEqual({ live: expect.toSatisfy((live) => live < alone * 1.2), memory: 0 });
    for (let owner = 0; owner < 10; owner++)
      await new Conversation(engine, { system: chat.system, owner: `${owner}` }).send("hi", short);
    expect(engine.stats().bytes.memory).toSatisfy((bytes) => bytes > alone * 0.9 && bytes < alone * 1.5);
  });
});

test("an adapter changes the logits, and its cached turns are exact", async () => {
  const adapter = await randomAdapter(1);
  const watch = watchDecodes();
  const firstLogits = async (adapters) => {
    const engine = await tinyEngine({ adapters });
    const chat = new Conversation(engine, { system });
    watch.draws = [];
    for (const text of ["one", "two"]) await chat.send(text, short);
    await expectColdEqual(engine.model, watch.draws);
    return watch.draws[0].logits;
  };
  const base = await firstLogits([]);
  expect(maxDifference(base, await firstLogits([adapter]))).toBeGreaterThan(0.1);
  expect(maxDifference(base, await firstLogits([{ path: adapter, scale: 0 }]))).toBeLessThan(TOLERANCE);
});
