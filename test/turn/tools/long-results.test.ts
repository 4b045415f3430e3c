import fc from "fast-check";
import { expect, test } from "vitest";
import { Conversation, memoryStore, tool } from "../../../src";
import { scriptedEngine } from "../../../src/testing";

const text = (count) => "word ".repeat(count);
const dump = tool({ name: "dump", handler: ({ size }) => text(size) });
const tools = [dump, tool({ name: "ask" })];
const dumping = (size) => ({ name: "dump", arguments: { size } });

test("a result longer than the window, beside a call that waits, lets answer and send go on", async () => {
  const engine = scriptedEngine([{ toolCalls: [dumping(900), { name: "ask" }] }, "done", "more"], { contextSize: 300 });
  const chat = new Conversation(engine, { tools });
  const { toolCalls } = await chat.send("go");
  expect((await chat.answer([{ callId: toolCalls[0].id, result: "yes" }])).text).toBe("done");
  expect(engine.requests[1].messages.slice(-2).map(({ content }) => content)).toEqual([
    expect.stringMatching(/too many/),
    "yes",
  ]);
  expect((await chat.send("and?")).text).toBe("more");
});

test("a result past the limit of a message is not stored, and one that 0.1.0 stored opens and goes on", async () => {
  const huge = "x".repeat(2 ** 24 + 1);
  const engine = scriptedEngine([{ toolCalls: [{ name: "huge" }, { name: "ask" }] }, "done"]);
  const location = { store: memoryStore(), id: "c1", tools: [tool({ name: "huge", handler: () => huge }), tools[1]] };
  const chat = await Conversation.create(engine, location);
  const { toolCalls } = await chat.send("go");
  expect((await Conversation.open(engine, location)).messages[2].content).toMatch(/too many/);

  const json = chat.toJSON();
  Object.assign(json.messages[2], { content: huge, tokens: 2 ** 22 });
  await location.store.append({ id: "old" }, null, { version: "1", data: { ...json, id: "old" } });
  const old = await Conversation.open(engine, { ...location, id: "old" });
  expect((await old.answer([{ callId: toolCalls[0].id, result: "yes" }])).text).toBe("done");
  expect(old.messages[2].content).toHaveLength(huge.length);
});

test("no sequence of results leaves a conversation unable to go on or to open", async () => {
  const size = fc.constantFrom(0, 5, 100, 200, 290, 2000);
  const call = fc.oneof(size.map(dumping), fc.constant({ name: "ask" }));
  const steps = fc.array(fc.array(call, { minLength: 1, maxLength: 5 }), { minLength: 1, maxLength: 12 });
  const stopReasons = new Set();
  const walk = async (script, answerSize, maxSteps, pinned) => {
    const replies = [...script.map((toolCalls) => ({ toolCalls })), "done"];
    let isOver = false;
    const engine = scriptedEngine(
      Array(99).fill(() => (isOver ? "fine" : replies.shift())),
      { contextSize: 300 },
    );
    const location = { store: memoryStore(), id: "c1", tools };
    let reply = await (await Conversation.create(engine, location)).send("go", { maxSteps, pinned });
    while (reply.toolCalls.length > 0) {
      const answers = reply.toolCalls.map(({ id }) => ({ callId: id, result: text(answerSize) }));
      reply = await (await Conversation.open(engine, location)).answer(answers, { maxSteps });
    }
    stopReasons.add(reply.stopReason);
    isOver = true;
    expect((await (await Conversation.open(engine, location)).send("and?")).text).toBe("fine");
  };
  await fc.assert(fc.asyncProperty(steps, size, fc.constantFrom(1, 16), fc.boolean(), walk), { seed: 1, numRuns: 150 });
  expect(stopReasons).toEqual(new Set(["end", "maxSteps", "contextFull"]));
});

test("a pinned turn's long result gives way to later turns", async () => {
  const engine = scriptedEngine([{ toolCalls: [dumping(280)] }, "fine"], { contextSize: 300 });
  const chat = new Conversation(engine, { tools });
  await chat.send("go", { pinned: true, maxSteps: 1 });
  expect((await chat.send("and?")).text).toBe("fine");
});
