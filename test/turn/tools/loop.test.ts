import { expect, test, vi } from "vitest";
import { z } from "zod";
import { Conversation, memoryStore, tool, truncateHead } from "../../../src";
import { defer } from "../../../src/core/lifetime";
import { scriptedEngine } from "../../../src/testing";
import { failsWith } from "../../support/engines";
import { runScript } from "../../support/processes";
import { words } from "../../support/random";

const calling = (...calls) => ({ toolCalls: calls.map(([name, args]) => ({ name, arguments: args })) });
const results = ({ messages }) => messages.filter(({ role }) => role === "tool").map(({ content }) => content);
const add = tool({
  name: "add",
  parameters: z.object({ a: z.number(), b: z.number().default(10) }),
  handler: ({ a, b }) => ({ sum: a + b }),
});

test("calls run side by side, stream as events, and their results go back in order", async () => {
  const { promise: second, resolve } = defer();
  const slow = tool({ name: "slow", handler: (_args, { owner }) => second.then(() => owner) });
  const quick = tool({ name: "quick", handler: () => resolve() });
  const engine = scriptedEngine([
    { text: "Wait. ", ...calling(["slow"], ["quick"]) },
    calling(["add", { a: 1 }]),
    { reasoning: "hm", text: "Done" },
  ]);
  const chat = new Conversation(engine, { owner: "u42", tools: [slow, quick, add] });
  const reply = chat.send("go", { toolChoice: "required" });
  const events = [];
  for await (const { type, call } of reply.events()) events.push(`${type} ${call?.name ?? ""}`.trim());
  expect(events.filter((event) => event !== "text")).toEqual([
    "toolCall slow",
    "toolCall quick",
    "toolResult quick",
    "toolResult slow",
    "toolCall add",
    "toolResult add",
    "reasoning",
  ]);
  expect(await reply).toMatchObject({ text: "Wait. Done", reasoning: "hm", stopReason: "end", steps: [{}, {}, {}] });
  expect(results(chat)).toEqual(["u42", "null", '{"sum":11}']);
  expect(engine.requests.map(({ toolChoice }) => toolChoice)).toEqual(["required", undefined, undefined]);
  expect(engine.requests[2].messages).toEqual(chat.messages.slice(0, -1));
});

test("a handler's error, bad arguments and an unknown tool go back to the model", async () => {
  const handler = vi.fn(() => Promise.reject(new Error("out of stock")));
  const order = tool({
    name: "order",
    parameters: { type: "object", properties: { n: { type: "integer" } } },
    handler,
  });
  const engine = scriptedEngine([
    calling(["order", { n: 1 }], ["order", { n: "x" }], ["add", {}], ["nothing"]),
    "Sorry",
  ]);
  const chat = new Conversation(engine, { tools: [order, add] });
  await chat.send("go");
  expect(results(chat)).toEqual([
    "Error: out of stock",
    expect.stringMatching(/^Error: #\/n breaks type: .*integer/),
    expect.stringMatching(/^Error: #\/a: /),
    "Error: There is no tool named nothing",
  ]);
  expect(handler).toHaveBeenCalledTimes(1);
});

test("the loop stops at maxSteps, or when aborted, with every call answered", async () => {
  const chat = new Conversation(scriptedEngine(Array(9).fill(calling(["add", { a: 1 }]))), { tools: [add] });
  expect(await chat.send("go", { maxSteps: 3 })).toMatchObject({ stopReason: "maxSteps", toolCalls: [] });
  expect(results(chat)).toHaveLength(3);

  const controller = new AbortController();
  const handler = vi.fn(() => new Promise(() => controller.abort()));
  const stuck = new Conversation(scriptedEngine([calling(["hang"])]), { tools: [tool({ name: "hang", handler })] });
  expect((await stuck.send("go", { signal: controller.signal })).stopReason).toBe("aborted");
  expect([handler.mock.calls[0][1].signal.aborted, results(stuck)]).toEqual([true, ["Error: The call was aborted"]]);
});

test("a call without a handler waits for the application, across a restart", async () => {
  const engine = scriptedEngine([calling(["add", { a: 1 }], ["approve", { z: 1, a: 2 }]), "Approved"]);
  const location = { store: memoryStore(), id: "c1", tools: [add, tool({ name: "approve" })] };
  const { stopReason, toolCalls } = await (await Conversation.create(engine, location)).send("go");
  expect([stopReason, toolCalls]).toEqual([
    "toolCalls",
    [{ id: expect.any(String), name: "approve", arguments: '{"z":1,"a":2}' }],
  ]);
  const chat = await Conversation.open(engine, location);
  expect(chat.pendingToolCalls).toEqual(toolCalls);
  await expect(chat.send("never mind")).rejects.toEqual(failsWith("INVALID_ARGUMENT", /answer\(\)/));
  await expect(chat.answer([{ callId: "other", result: 1 }])).rejects.toEqual(failsWith("INVALID_ARGUMENT", /other/));
  await expect(chat.answer([])).rejects.toEqual(failsWith("INVALID_ARGUMENT", /await their results/));
  expect((await chat.answer([{ callId: toolCalls[0].id, result: true }])).text).toBe("Approved");
  expect(results(chat)).toEqual(['{"sum":11}', "true"]);
});

test("at any budget, a call stays with its results and the window starts at a user turn", async () => {
  for (let maxTokens = 1; maxTokens < 400; maxTokens += 7) {
    const engine = scriptedEngine(
      Array.from({ length: 16 }, (_, n) => (n % 2 ? words(n, n) : calling(["add", { a: n }], ["add", { a: 0 }]))),
    );
    const chat = new Conversation(engine, { tools: [add], window: truncateHead({ maxTokens }) });
    for (let turn = 0; turn < 8; turn++) await chat.send(words(10, turn));
    for (const { messages } of engine.requests)
      expect(messages.map(({ role }) => role[0]).join("")).toMatch(/^(uatta)*u(att)?$/);
  }
});

test("a schema gives a validated value, none when cut short, and an error when broken", async () => {
  const chat = new Conversation(scriptedEngine(['{"n": "7"}', '{"n": "7"}', '{"n": 7}']));
  const schema = z.object({ n: z.string().transform(Number) });
  expect((await chat.send("go", { schema })).value).toEqual({ n: 7 });
  expect(await chat.send("go", { schema, maxTokens: 1 })).toMatchObject({ value: undefined, stopReason: "maxTokens" });
  await expect(chat.send("go", { schema })).rejects.toEqual(failsWith("INVALID_OUTPUT", /#\/n/));
  expect(chat.messages).toHaveLength(4);
});

test("misuse is named", async () => {
  const chat = new Conversation(scriptedEngine([]), { tools: [add] });
  await expect(chat.send("x", { toolChoice: { name: "sub" } })).rejects.toEqual(failsWith("INVALID_ARGUMENT", /"add"/));
  await expect(chat.send("x", { schema: {} })).rejects.toEqual(failsWith("INVALID_ARGUMENT", /toolChoice/));
  await expect(chat.send("x")).rejects.toEqual(failsWith("NOT_FOUND", /script/));
  expect(() => tool({ name: "two words" })).toThrow(failsWith("INVALID_ARGUMENT"));
  expect(() => new Conversation(scriptedEngine([]), { tools: [add, add] })).toThrow(
    failsWith("INVALID_ARGUMENT", /different names/),
  );
});

test("the scripted and remote engines load no addon", async () => {
  const { stdout } = await runScript(
    `require("kvchat/openai");
    console.log((await new kvchat.Conversation(require("kvchat/testing").scriptedEngine(["hi"])).send("x")).text);`,
    { env: { KVCHAT_ADDON: "none" } },
  );
  expect(stdout).toBe("hi\n");
});

test("a result too long for the window becomes an error for the model, and the turn is kept", async () => {
  const dump = tool({ name: "dump", handler: () => words(500, 1) });
  const engine = scriptedEngine([calling(["dump"], ["add", { a: 1 }]), "Too long"], { contextSize: 200 });
  const chat = new Conversation(engine, { tools: [dump, add] });
  expect((await chat.send("go")).text).toBe("Too long");
  expect(results(chat)).toEqual([expect.stringContaining("500 tokens"), '{"sum":11}']);
});

test("a handler that calls its own conversation gets an error instead of waiting for ever", async () => {
  const other = new Conversation(scriptedEngine(["elsewhere"]));
  const handlers = {
    own: () => Promise.resolve().then(() => chat.saveState()),
    other: async () => (await other.send("hi")).text,
  };
  const tools = Object.entries(handlers).map(([name, handler]) => tool({ name, handler }));
  const chat = new Conversation(scriptedEngine([calling(["own"], ["other"]), "Done", "Next"]), { tools });
  const [, next] = await Promise.all([chat.send("go"), chat.send("queued from outside")]);
  expect(results(chat)).toEqual([expect.stringContaining("cannot call the conversation"), "elsewhere"]);
  expect(next.text).toBe("Next");
});
