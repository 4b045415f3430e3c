import { expect, test, vi } from "vitest";
import { Conversation, memoryStore, recall, summarize, tool } from "../../src";
import { ChatTemplate } from "../../src/llama/chat-template";
import { Scheduler } from "../../src/scheduler/scheduler";
import { complete } from "../../src/turn/whole-history/complete";
import { failsWith, short } from "../support/engines";
import { seeded, words } from "../support/random";
import { CALL, scriptedModel } from "../support/scripted-model";
import { model, serve } from "../support/serve";

const never = () => new Promise(() => {});
const user = (content) => ({ role: "user", content });
const endless = { ...short, maxTokens: 100_000, reasoning: false };
const past = Array.from({ length: 40 }, (_, n) => ({ role: n % 2 ? "assistant" : "user", content: words(100, n) }));
const keys = (count) => JSON.stringify(Object.fromEntries(Array.from({ length: count }, (_, n) => [`k${n}`, 1])));
const calling = (text) => ({ role: "assistant", tool_calls: [{ id: "a", function: { name: "f", arguments: text } }] });
const functions = (count, fields) =>
  Array.from({ length: count }, (_, n) => ({ type: "function", function: { name: `f${n}`, ...fields } }));

/** Bodies that no window holds, and what the answer must name. */
const HOPELESS = {
  "100,000 empty messages": [{ messages: Array(100_000).fill(user("")) }, /50000 items/],
  "10,000 empty messages": [{ messages: Array(10_000).fill(user("")) }, /context length/],
  "arguments with 100,000 keys": [{ messages: [user("hi"), calling(keys(100_000))] }, /4096 keys/],
  "long arguments": [{ messages: [user("hi"), calling(JSON.stringify({ a: words(1e5, 1) }))] }, /context length/],
  "60 long descriptions": [{ tools: functions(60, { description: "word ".repeat(12_000) }) }, /context length/],
  "30 large schemas": [{ tools: functions(30, { parameters: { enum: words(15_000, 1).split(" ") } }) }, /parameters/],
  "1,000 tools": [{ tools: functions(1000, {}) }, /512 items/],
  "a 1 MB reply": [
    { messages: [user("hi"), { role: "assistant", content: words(2e5, 1) }, user("hi")] },
    /context length/,
  ],
  "a 1 MB system prompt": [{ messages: [{ role: "system", content: words(2e5, 1) }, user("hi")] }, /context length/],
  "a 1 MB result": [
    { messages: [calling("{}"), { role: "tool", tool_call_id: "a", content: words(2e5, 1) }] },
    /context length/,
  ],
  "deep nesting": [{ metadata: JSON.parse(`${"[".repeat(1000)}${"]".repeat(1000)}`) }, /levels/],
};

test.each(Object.entries(HOPELESS))(
  "a request with %s is refused before the template runs",
  async (_name, [fields, cause]) => {
    const { client } = await serve();
    const render = vi.spyOn(ChatTemplate.prototype, "render");
    const error = await client.chat.completions
      .create({ model, messages: [user("hi")], ...fields })
      .catch((reason) => reason);
    const renderings = render.mock.calls.length;
    render.mockRestore();
    expect([error.status, error.message, renderings]).toEqual([400, expect.stringMatching(cause), 0]);
  },
);

test("a prefix may leave 100 brackets open, whatever its strings hold", async () => {
  const chat = new Conversation((await scriptedModel()).engine);
  for (const prefix of ["[".repeat(20_000), '["]",'.repeat(101)])
    await expect(chat.send("hi", { prefix })).rejects.toEqual(failsWith("INVALID_ARGUMENT", /100 open brackets/));
  expect((await chat.send("hi", { ...short, prefix: "[]".repeat(200) })).stopReason).toBe("maxTokens");
});

test.each([
  ["drops", {}, "maxTokens"],
  [
    "shows",
    { chatTemplate: "{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}<|im_end|>{% endfor %}" },
    "CONTEXT_OVERFLOW",
  ],
])(
  "a great deal of earlier reasoning counts as it should for a template that %s it",
  async (_name, options, expected) => {
    const { engine } = await scriptedModel(options);
    const messages = [user("hi"), { role: "assistant", content: "ok", reasoning: words(50_000, 1) }, user("hi")];
    const outcome = () =>
      complete(engine, { ...short, messages }).then(
        ({ stopReason }) => stopReason,
        ({ code }) => code,
      );
    expect([await outcome(), await outcome()]).toEqual([expected, expected]);
  },
);

test("beside hostile and hung neighbours of every kind, an ordinary chat takes a bounded number of steps", async () => {
  const blobs = { maxBytes: 1e9, list: async () => [], get: never, put: never, delete: async () => {} };
  const { engine, watch, say, clientFor } = await serve({ maxQueue: 20, cache: { blobs } }, ["hostile"]);
  const stop = new AbortController();
  const { signal } = stop;
  const chatOf = (options) => new Conversation(engine, { owner: "hostile", ...options });
  const afterPast = async (window) => {
    const chat = chatOf({ window });
    await chat.append(past);
    return chat.send("go", { ...short, signal });
  };
  const hungStore = (method) => async () => {
    const store = memoryStore();
    const chat = await Conversation.create(engine, { store, owner: "hostile" });
    store[method] = never;
    return chat.send("go", { ...short, signal });
  };
  const refused =
    ([fields]) =>
    () =>
      clientFor("hostile").chat.completions.create({ model, messages: [user("hi")], ...fields });
  const neighbours = [
    () => chatOf().send(words(2200, 1), { ...endless, signal }),
    () => chatOf().send(words(2200, 2), { ...endless, signal }),
    () => Promise.allSettled(Array.from({ length: 40 }, () => chatOf().send("go", { ...endless, signal }))),
    () => afterPast(summarize({ write: never })),
    () => afterPast(recall({ embed: never })),
    () => afterPast({ select: never }),
    hungStore("append"),
    hungStore("isLatest"),
    () => chatOf().send("go", { prefix: "[".repeat(20_000) }),
    () =>
      chatOf().send("go", {
        grammar: 'root ::= "a"',
        logitBias: { [engine.tokenizer.encode("a")[0]]: -Infinity },
        signal,
      }),
    () => chatOf().clear(),
    ...Object.values(HOPELESS).map(refused),
  ];
  const handler = vi.fn(never);
  say(CALL);
  const started = [
    chatOf({ tools: [tool({ name: "weather", handler })] })
      .send("go", { signal })
      .catch(() => {}),
  ];
  await vi.waitFor(() => expect(handler).toHaveBeenCalled());

  const random = seeded(1);
  const chat = await Conversation.create(engine, { store: memoryStore(), owner: "ordinary" });
  const steps = [];
  while (neighbours.length > 0) {
    for (let count = 0; count < 3 && neighbours.length > 0; count++)
      started.push(
        neighbours
          .splice(Math.floor(random() * neighbours.length), 1)[0]()
          .catch(() => {}),
      );
    // Steps are counted while its job is with the scheduler, since the neighbours' go on as the event loop is shared.
    let before: number;
    const { run } = Scheduler.prototype;
    const spy = vi.spyOn(Scheduler.prototype, "run").mockImplementation(function (job, ...rest) {
      const isCounted = job.owner === "ordinary" && job.output;
      if (isCounted) before = watch.batches.length;
      return run.call(this, job, ...rest).finally(() => isCounted && steps.push(watch.batches.length - before));
    });
    const reply = await chat
      .send(words(10, steps.length), { ...short, reasoning: false })
      .finally(() => spy.mockRestore());
    expect(reply.stopReason).toBe("maxTokens");
  }
  expect(engine.stats().queued).toBeGreaterThan(0);
  expect(steps).toHaveLength(8);
  expect(Math.max(...steps)).toBeLessThan(30);
  stop.abort();
  await Promise.all(started);
});
