import { setTimeout } from "node:timers/promises";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { Conversation, fileStore, memoryStore, recall, summarize, tool } from "../../src";
import { defer } from "../../src/core/lifetime";
import { openaiEngine } from "../../src/engines/openai";
import { scriptedEngine } from "../../src/testing";
import { complete } from "../../src/turn/whole-history/complete";
import { failsWith, short, temporaryFolder, tinyEngine } from "../support/engines";
import { runScript } from "../support/processes";
import { words } from "../support/random";
import { fourMethods } from "../support/stores";

const talker = (replies = Array(99).fill("ok")) => scriptedEngine(replies, { contextSize: 100 });
const contents = ({ messages }) => messages.map(({ content }) => content);
const long = Array.from({ length: 8 }, (_, n) => ({ role: n % 2 ? "assistant" : "user", content: words(20, n) }));
const outcomeOf = (call) =>
  call.then(
    (result) => result?.stopReason ?? "resolved",
    ({ code }) => code,
  );

async function withHistory(engine, options) {
  const chat = new Conversation(engine, options);
  await chat.append(long);
  return chat;
}

async function stored(method, hang, engine = talker()) {
  const store = memoryStore();
  const chat = await Conversation.create(engine, { store, id: "c1", owner: "u" });
  const [message] = await chat.append({ role: "user", content: "hi" });
  store[method] = hang;
  return { engine, chat, message, location: { store, id: "c1", owner: "u" } };
}

const remote = (create, countTokens) =>
  openaiEngine({ chat: { completions: { create } } }, { model: "m", contextSize: 99, countTokens });
const sending = (engine, chat, more = {}) => [engine, (signal) => chat.send("go", { signal, ...more })];
const withPolicy =
  (window) =>
  async (hang, engine = talker()) =>
    sending(engine, await withHistory(engine, { window: window(hang) }));
const onStore = (method, call) => async (hang) => {
  const parts = await stored(method, hang);
  return [parts.engine, (signal) => call(parts, { signal })];
};

/** What hangs, how the call ends when it is aborted, and a way to start it. */
const HANGS = [
  ["a policy", "aborted", withPolicy((select) => ({ select }))],
  ["a summary's write", "aborted", withPolicy((write) => summarize({ write }))],
  ["embed", "aborted", withPolicy((embed) => recall({ embed }))],
  [
    "a policy, in prefill",
    "resolved",
    async (select, engine = talker()) => [
      engine,
      (signal) => new Conversation(engine, { window: { select } }).prefill("", { signal }),
    ],
  ],
  [
    "a policy, for a whole history",
    "aborted",
    async (select, engine = talker()) => [
      engine,
      (signal) => complete(engine, { messages: long, window: { select }, signal }),
    ],
  ],
  [
    "a handler",
    "aborted",
    async (handler, engine = talker([{ toolCalls: [{ name: "a" }] }])) =>
      sending(engine, new Conversation(engine, { tools: [tool({ name: "a", handler })] })),
  ],
  [
    "a schema's validate",
    "ABORTED",
    async (validate, engine = talker(["{}"])) =>
      sending(engine, new Conversation(engine), {
        schema: { "~standard": { validate, jsonSchema: { input: () => ({}) } } },
      }),
  ],
  ["a remote endpoint", "ABORTED", async (hang, engine = remote(hang)) => sending(engine, new Conversation(engine))],
  ["countTokens", "ABORTED", async (hang, engine = remote(hang, hang)) => sending(engine, new Conversation(engine))],
  [
    "countTokens, in append",
    "ABORTED",
    async (hang, engine = remote(hang, hang)) => [
      engine,
      (signal) => new Conversation(engine).append(long, { signal }),
    ],
  ],
  ["the store, before a turn", "aborted", onStore("isLatest", ({ chat }, options) => chat.send("go", options))],
  ["the store, after a turn", "ABORTED", onStore("append", ({ chat }, options) => chat.send("go", options))],
  ["the store, in append", "ABORTED", onStore("append", ({ chat }, options) => chat.append(long, options))],
  ["the store, in checkout", "ABORTED", onStore("append", ({ chat }, options) => chat.checkout(null, options))],
  ["the store, in saveState", "ABORTED", onStore("append", ({ chat }, options) => chat.saveState(options))],
  ["the store, in clear", "ABORTED", onStore("replace", ({ chat }, options) => chat.clear(options))],
  [
    "the store, in erase",
    "ABORTED",
    onStore("replace", ({ chat, message }, options) => chat.erase(message.id, options)),
  ],
  ["the store, in reload", "ABORTED", onStore("read", ({ chat }, options) => chat.reload(options))],
  [
    "the store, in create",
    "ABORTED",
    onStore("append", ({ engine, location }, options) =>
      Conversation.create(engine, { ...location, id: "c2", ...options }),
    ),
  ],
  [
    "the store, in open",
    "ABORTED",
    onStore("read", ({ engine, location }, options) => Conversation.open(engine, { ...location, ...options })),
  ],
  [
    "the store, in delete",
    "ABORTED",
    onStore("delete", ({ engine, location }, options) => Conversation.delete(engine, { ...location, ...options })),
  ],
  [
    "the store, in deleteOwner",
    "ABORTED",
    onStore("list", ({ engine, location: { store, owner } }, options) =>
      Conversation.deleteOwner(engine, { store, owner, ...options }),
    ),
  ],
];

describe.concurrent("a wait that would never end", () => {
  for (const [name, aborted, prepare] of HANGS) {
    test(`for ${name} ends with the signal, and with dispose`, async ({ expect }) => {
      const end = async (stop) => {
        const reached = defer();
        const [engine, call] = await prepare(() => new Promise(() => reached.resolve()));
        const controller = new AbortController();
        const outcome = outcomeOf(call(controller.signal));
        await reached.promise;
        await stop(controller, engine);
        return outcome;
      };
      expect(await end((controller) => controller.abort())).toBe(aborted);
      expect(await end((_controller, engine) => engine.dispose())).toBe("DISPOSED");
    });
  }
});

test("a turn that waits behind a hung one ends with its own signal, and keeps nothing", async () => {
  const chat = new Conversation(talker([() => new Promise(() => {}), "ok"]));
  const [hung, queued] = [chat.send("one"), chat.send("two")];
  queued.abort();
  expect(await outcomeOf(queued)).toBe("aborted");
  hung.abort();
  await chat.send("three");
  expect(contents(chat)).toEqual(["three", "ok"]);
});

test("a summary or an embedding that hangs in idle time holds up neither others' idle work nor its own next turn", async () => {
  const engine = await tinyEngine({ contextSize: 256 });
  const answer = (result) => vi.fn(result).mockReturnValueOnce(new Promise(() => {}));
  const [write, embed] = [answer(() => "gist"), answer((texts) => texts.map(() => [1]))];
  for (const [hook, window] of [
    [write, summarize({ write, maxTokens: 5 })],
    [embed, recall({ embed })],
  ]) {
    const stuck = new Conversation(engine, { window });
    const other = vi.fn(({ previous }) => previous);
    while (hook.mock.calls.length === 0) {
      await stuck.send(words(10, 1), short);
      await setTimeout(40);
    }
    await new Conversation(engine, { window: { select: other } }).send("hi", short);
    await vi.waitFor(() => expect(other).toHaveBeenLastCalledWith(expect.objectContaining({ ahead: true })), 5000);
    expect((await stuck.send(words(30, 2), short)).stopReason).toBe("maxTokens");
  }
  await engine.idle();
});

test.each([
  ["before the next call", ["one", "ok", "two", "ok"], 1],
  ["during the next turn", ["two", "ok"], 2],
  ["never", ["two", "ok"], 1],
])("an aborted write that arrives %s leaves memory and store in agreement", async (when, expected, branches) => {
  const store = memoryStore();
  let arrive: () => Promise<boolean>;
  const secondReply = async () => {
    if (when === "during the next turn") await arrive();
    return "ok";
  };
  const engine = talker(["ok", secondReply]);
  const chat = await Conversation.create(engine, { store, id: "c1" });
  const { append } = store;
  const controller = new AbortController();
  vi.spyOn(store, "append").mockImplementationOnce((...args) => {
    arrive = () => append(...args);
    controller.abort();
    return new Promise(() => {});
  });
  chat.state.count = 1;
  await expect(chat.send("one", { signal: controller.signal })).rejects.toEqual(failsWith("ABORTED", /store/));
  if (when === "before the next call") await arrive();
  chat.state.count = 2;
  await chat.send("two");
  expect([contents(chat), chat.branches().length, chat.state]).toEqual([expected, branches, { count: 2 }]);
  expect((await Conversation.open(engine, { store, id: "c1" })).toJSON()).toEqual(chat.toJSON());
});

test.each([
  ["a store", (folder) => fileStore(folder)],
  ["a store with four methods", (folder) => fourMethods(fileStore(folder))],
])(
  "in %s, this process's objects take turns, and another process's write is noticed before generating",
  async (_name, open) => {
    const [folder, engine] = [temporaryFolder(), talker(["A", "B", "C", "D"])];
    const location = () => ({ store: open(folder), id: "c1" });
    await Conversation.create(engine, location());
    const [first, second] = [await Conversation.open(engine, location()), await Conversation.open(engine, location())];
    first.state.a = second.state.b = 1;
    await Promise.all([first.send("a"), second.send("b"), first.send("c")]);
    expect([contents(first), first.state]).toEqual([["a", "A", "b", "B", "c", "C"], { a: 1, b: 1 }]);
    expect(contents(engine.requests[1])).toEqual(["a", "A", "b"]);

    await runScript(`const location = { store: kvchat.fileStore(${JSON.stringify(folder)}), id: "c1" };
    await (await kvchat.Conversation.open(require("kvchat/testing").scriptedEngine(["far"]), location)).send("away");`);
    await expect(first.send("d")).rejects.toEqual(failsWith("CONFLICT", /reload/));
    expect(engine.requests).toHaveLength(3);
    await first.reload();
    await first.send("d");
    expect(contents(first).slice(-4)).toEqual(["away", "far", "d", "D"]);
  },
);

test("two objects that change one key of the state conflict, so that no update is lost", async () => {
  const [engine, location] = [talker(), { store: memoryStore(), id: "c1" }];
  const chats = [
    await Conversation.create(engine, { ...location, state: { count: 0 } }),
    await Conversation.open(engine, location),
  ];
  for (const chat of chats) chat.state.count++;
  expect(await Promise.all(chats.map((chat) => outcomeOf(chat.send("go"))))).toEqual(["end", "CONFLICT"]);
});

test("a handler that opens its own conversation cannot wait for it", async () => {
  const [engine, location] = [talker([{ toolCalls: [{ name: "a" }] }, "ok"]), { store: memoryStore(), id: "c1" }];
  const handler = async () => outcomeOf((await Conversation.open(engine, location)).saveState());
  const chat = await Conversation.create(engine, { ...location, tools: [tool({ name: "a", handler })] });
  await chat.send("go");
  expect(chat.messages[2].content).toBe("BUSY");
});

test("any number of drafts, and of turns on one signal, print no warning", async () => {
  const warn = vi.fn();
  process.on("warning", warn);
  onTestFinished(() => void process.off("warning", warn));
  const [engine, { signal }] = [await tinyEngine(), new AbortController()];
  const chat = new Conversation(engine);
  const many = (call) => Promise.all(Array.from({ length: 30 }, (_, n) => call(words(n + 1, 1))));
  await many((draft) => chat.prefill(draft));
  await many((text) => new Conversation(engine).send(text, { ...short, signal }));
  await setTimeout(1);
  expect(warn).not.toHaveBeenCalled();
});

test("a policy that hangs in mid-reply holds up nobody's idle work", async () => {
  const engine = await tinyEngine({ contextSize: 64 });
  const hang = vi.fn(({ previous }) => (hang.mock.calls.length > 1 ? new Promise(() => {}) : previous));
  const reply = new Conversation(engine, { window: { select: hang } }).send("hi", { ...short, maxTokens: 200 });
  await vi.waitFor(() => expect(hang).toHaveBeenCalledTimes(2));
  const other = vi.fn(({ previous }) => previous);
  await new Conversation(engine, { window: { select: other } }).send("hi", short);
  await vi.waitFor(() => expect(other).toHaveBeenLastCalledWith(expect.objectContaining({ ahead: true })), 5000);
  reply.abort();
  expect(await reply).toMatchObject({ stopReason: "aborted", text: expect.stringMatching(/./) });
});

test("a prefill does not wait for others' replies because its window was begun in the background", async () => {
  const engine = await tinyEngine({ contextSize: 4096 });
  const neighbour = defer();
  const select = async ({ ahead, previous, generate }) => {
    if (!ahead) return previous;
    const stream = new Conversation(engine).send("go", { ...short, maxTokens: 3000 });
    await stream[Symbol.asyncIterator]().next();
    neighbour.resolve({ stream });
    await generate([{ role: "user", content: "Summarize" }], short);
    return previous;
  };
  const chat = new Conversation(engine, { window: { select } });
  await chat.send("hi", short);
  const [{ stream }] = await Promise.all([neighbour.promise, setTimeout(30)]);
  await chat.prefill("hello there");
  stream.abort();
  expect((await stream).stopReason).toBe("aborted");
});

test("a copy of the same name in another store has a queue of its own", async () => {
  const { engine, chat, location } = await stored("list", undefined);
  const archive = memoryStore();
  const copy = await Conversation.create(engine, { ...location, store: archive, from: chat });
  archive.append = () => new Promise(() => {});
  copy.saveState();
  expect((await chat.send("go")).text).toBe("ok");
});
