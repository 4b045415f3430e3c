import { expect, test } from "vitest";
import { Conversation, memoryStore, toOpenAIMessages } from "../../src";
import { scriptedEngine } from "../../src/testing";
import { failsWith, openEngine, short, tinyEngine } from "../support/engines";
import { REAL_MODEL } from "../support/real-model";

const contents = ({ messages }) => messages.map(({ content }) => content);

test("a real model recalls an earlier turn, and pays only for the new one", async () => {
  const chat = new Conversation(await openEngine(REAL_MODEL));
  const first = await chat.send("My cat is called Biscuit.", { temperature: 0, maxTokens: 40 });
  const second = await chat.send("What is my cat called?", { temperature: 0, maxTokens: 40 });
  expect(second.text).toContain("Biscuit");
  expect(second.usage.cachedTokens).toBeGreaterThanOrEqual(first.usage.promptTokens + first.usage.generatedTokens - 1);
  expect(second.usage.evaluatedTokens).toBeLessThan(20);
});

test("a reply streams, resolves and is recorded, frozen", async () => {
  const engine = await tinyEngine();
  const chat = new Conversation(engine);
  const metadata = { channel: ["web"] };
  const reply = chat.send("hello there", { ...short, prefix: "Well,", metadata });
  let streamed = "";
  for await (const text of reply) streamed += text;
  const result = await reply;
  metadata.channel.push("changed");
  expect(result).toMatchObject({ text: streamed, stopReason: "maxTokens", message: chat.messages[1] });
  expect(streamed).toMatch(/^Well,./s);
  expect(chat.messages).toEqual([
    {
      id: expect.any(String),
      time: expect.any(Number),
      role: "user",
      content: "hello there",
      tokens: await engine.countTokens("hello there"),
      metadata: { channel: ["web"] },
    },
    {
      id: expect.any(String),
      time: expect.any(Number),
      role: "assistant",
      content: streamed,
      tokens: 6 + (await engine.countTokens("Well,")),
      stopReason: "maxTokens",
      timings: result.timings,
    },
  ]);
  expect(result.timings.firstTokenMs).toBeLessThanOrEqual(result.timings.totalMs);
  for (const value of [chat.messages, chat.messages[0], chat.messages[0].metadata.channel])
    expect(Object.isFrozen(value)).toBe(true);
});

test("overlapping calls run in order, and a failed one holds up none", async () => {
  const chat = new Conversation(await tinyEngine());
  const calls = [
    chat.send("one", short),
    chat.edit("nothing", "x"),
    chat.append({ role: "user", content: "two" }),
    chat.send("three", short),
  ];
  expect((await Promise.allSettled(calls)).map(({ status }) => status)).toEqual([
    "fulfilled",
    "rejected",
    "fulfilled",
    "fulfilled",
  ]);
  expect(contents(chat)).toEqual(["one", expect.any(String), "two", "three", expect.any(String)]);
});

test("a signal, or leaving the loop, keeps the reply as far as it got", async () => {
  const chat = new Conversation(await tinyEngine());
  const controller = new AbortController();
  const reply = chat.send("go", { ...short, maxTokens: 800, signal: controller.signal });
  let streamed = "";
  for await (const text of reply) {
    streamed += text;
    controller.abort();
  }
  expect(await reply).toMatchObject({ text: streamed, stopReason: "aborted" });
  for await (const _ of chat.send("again", { ...short, maxTokens: 800 })) break;
  expect(chat.messages[3]).toMatchObject({ stopReason: "aborted", tokens: expect.toSatisfy((tokens) => tokens < 10) });
  expect(await chat.send("late", { signal: controller.signal })).toMatchObject({ text: "", stopReason: "aborted" });
});

test("edits and regenerations are branches that can be listed and returned to", async () => {
  const chat = new Conversation(await tinyEngine());
  await chat.send("one", short);
  await chat.send("two", short);
  const original = chat.messages;
  await chat.regenerate({ ...short, seed: 2 });
  expect(chat.messages.slice(0, 3)).toEqual(original.slice(0, 3));
  await chat.edit(original[0].id, "uno", short);
  expect(chat.branches().map(({ messages, current }) => [messages.length, current])).toEqual([
    [4, false],
    [4, false],
    [2, true],
  ]);
  await chat.checkout(chat.branches()[0].id);
  expect(chat.messages).toEqual(original);
  await expect(chat.edit(original[1].id, "x")).rejects.toEqual(failsWith("INVALID_ARGUMENT", /regenerate/));
  await expect(chat.checkout("unknown")).rejects.toEqual(failsWith("NOT_FOUND"));
});

test("a fork is independent, and clear keeps only the system prompt and state", async () => {
  const chat = new Conversation(await tinyEngine(), { system: "s", state: { cart: [1] } });
  await chat.send("one", short);
  const fork = chat.fork();
  fork.state.cart.push(2);
  await chat.clear();
  expect([chat.messages, chat.branches(), chat.system, chat.state]).toEqual([[], [], "s", { cart: [1] }]);
  expect(fork.messages).toHaveLength(2);
  expect(fork.id).not.toBe(chat.id);
  await expect(chat.regenerate()).rejects.toEqual(failsWith("INVALID_ARGUMENT", /no user message/));
});

test("JSON holds every branch, any string and the state", async () => {
  const engine = await tinyEngine();
  const chat = new Conversation(engine, { system: "s", owner: "u" });
  chat.state.step = { done: true };
  await chat.send("lone \uD800 \0 \u2028", short);
  await chat.regenerate(short);
  const copy = Conversation.fromJSON(engine, `\uFEFF${JSON.stringify(chat, null, 2).replaceAll("\n", "\r\n")}`);
  expect(copy.toJSON()).toEqual(chat.toJSON());
  expect([copy.messages, copy.id, copy.owner, copy.branches().length]).toEqual([chat.messages, chat.id, "u", 2]);
  const damaged = chat.toJSON();
  damaged.messages[1].content = 5;
  expect(() => Conversation.fromJSON(engine, damaged)).toThrow(failsWith("INVALID_ARGUMENT", /content of message 2/));
  chat.state.when = new Date();
  expect(() => chat.toJSON()).toThrow(failsWith("INVALID_ARGUMENT", /JSON values for state/));
});

test("bad input is named, and leaves the history alone", async () => {
  const engine = await tinyEngine();
  const chat = new Conversation(engine);
  const calls = [
    [() => chat.send(undefined), /a string/],
    [() => chat.send("x", { max_tokens: 1 }), /max_tokens/],
    [() => chat.send("x", { maxTokens: 0 }), /maxTokens/],
    [() => chat.send("x", { stop: [""] }), /stop string/],
    [() => chat.send("x", { metadata: { n: NaN } }), /metadata/],
    [() => chat.send("x".repeat(2 ** 24 + 1)), /at most 16777216/],
    [
      () =>
        chat.append([
          { role: "user", content: "fine" },
          { role: "robot", content: "" },
        ]),
      /role of message 2/,
    ],
    [() => tinyEngine({ contextSize: 40_000 }), /to 32768 for contextSize/],
  ];
  for (const [call, message] of calls) await expect(call()).rejects.toEqual(failsWith("INVALID_ARGUMENT", message));
  expect(() => new Conversation(Promise.resolve(engine))).toThrow(failsWith("INVALID_ARGUMENT", /await/));
  expect(chat.messages).toEqual([]);
});

test("wrong values for from, toOpenAIMessages and countTokens are named", async () => {
  const engine = await tinyEngine();
  const calls = [
    [() => Conversation.create(engine, { store: memoryStore(), from: {} }), /from/],
    [() => Conversation.create(engine, { store: memoryStore(), from: null }), /from/],
    [() => toOpenAIMessages(undefined), /conversation/],
    [() => toOpenAIMessages({}), /messages/],
    [() => toOpenAIMessages({ messages: [null] }), /message 1/],
    [() => engine.countTokens(5), /text/],
    [() => scriptedEngine([]).countTokens(undefined), /text/],
  ];
  for (const [call, cause] of calls)
    await expect(async () => call()).rejects.toEqual(failsWith("INVALID_ARGUMENT", cause));
});
