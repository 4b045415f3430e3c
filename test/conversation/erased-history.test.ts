import fc from "fast-check";
import { expect, test } from "vitest";
import { Conversation, memoryStore, summarize, tool } from "../../src";
import { scriptedEngine } from "../../src/testing";
import { failsWith } from "../support/engines";
import { words } from "../support/random";
import { fourMethods } from "../support/stores";

const card = "My card is SECRET4242";
const contents = ({ messages }) => messages.map(({ content }) => content);

test("on a store with four methods, clear erases, and loses nothing wherever it is cut off; erase is UNSUPPORTED", async () => {
  const engine = scriptedEngine([]);
  for (let writes = 0, isDone = false; !isDone; writes++) {
    const inner = fourMethods(memoryStore());
    let allowance = Infinity;
    const dying =
      (call) =>
      (...args) =>
        allowance-- > 0 ? call(...args) : Promise.reject(new Error("killed"));
    const store = { ...inner, append: dying(inner.append), delete: dying(inner.delete) };
    const chat = await Conversation.create(engine, { store, id: "c1", system: "s", state: { n: 1 } });
    const [message] = await chat.append({ role: "user", content: card });
    await expect(chat.erase(message.id)).rejects.toEqual(failsWith("UNSUPPORTED", /replace/));
    allowance = writes;
    isDone = await chat.clear().then(
      () => true,
      () => false,
    );
    const opened = await Conversation.open(engine, { store: inner, id: "c1" });
    expect([opened.system, opened.state, contents(opened)]).toEqual(["s", { n: 1 }, writes === 0 ? [card] : []]);
    allowance = Infinity;
    if (!isDone) await chat.clear();
    expect([
      (await inner.list()).conversations.length,
      JSON.stringify(await inner.read({ id: "c1" })).includes(card),
    ]).toEqual([1, false]);
  }
});

test("a call and its results leave together, on every branch, and the conversation goes on", async () => {
  for (const index of [1, 2, 3]) {
    const engine = scriptedEngine([{ toolCalls: [{ name: "a" }, { name: "a" }] }, "first", "second", "third"]);
    const location = { store: memoryStore(), id: "c1", tools: [tool({ name: "a" })] };
    const chat = await Conversation.create(engine, location);
    const { toolCalls, message } = await chat.send("go");
    for (const result of ["x", "y"]) {
      await chat.checkout(message.id);
      await chat.answer(toolCalls.map(({ id }) => ({ callId: id, result })));
    }
    await chat.erase(chat.messages[index].id);
    expect(chat.branches().map(contents)).toEqual([
      ["go", "first"],
      ["go", "second"],
    ]);
    await chat.send("more");
    expect(contents(await Conversation.open(engine, location))).toEqual(["go", "second", "more", "third"]);
    await expect(chat.erase(message.id)).rejects.toEqual(failsWith("NOT_FOUND"));
  }
});

test("whichever messages are erased, no summary or prompt has them again, and other summaries stay", async () => {
  const write = ({ summary = "", messages }) =>
    summary + messages.map(({ content }) => content.match(/#\d+#/)).join("");
  const step = fc.oneof({ weight: 4, arbitrary: fc.constant("send") }, fc.constant("regenerate"), fc.nat(99));
  let [dropped, kept] = [0, 0];
  const walk = async (steps) => {
    const engine = scriptedEngine(Array(99).fill("ok"), { contextSize: 200 });
    const location = { store: memoryStore(), id: "c1", window: summarize({ write, maxTokens: 5 }) };
    const chat = await Conversation.create(engine, location);
    const summaries = () => (chat.toJSON().windows ?? []).filter(({ window }) => window.lead).length;
    const erased = [];
    for (const [turn, next] of [...steps, "send"].entries()) {
      const [target, before] = [chat.messages[next % chat.messages.length], summaries()];
      if (next === "regenerate" && chat.messages.some(({ role }) => role === "user")) await chat.regenerate();
      else if (target === undefined) await chat.send(`#${turn}# ${words(25, turn)}`);
      else {
        await chat.erase(target.id);
        erased.push(...(target.content.match(/#\d+#/) ?? []));
        engine.requests.fill(null);
        if (before > 0) summaries() < before ? dropped++ : kept++;
      }
      await chat.prefill();
      const visible = JSON.stringify([
        await location.store.read(location),
        engine.requests.map((each) => each?.messages),
      ]);
      expect(erased.filter((mark) => visible.includes(mark))).toEqual([]);
    }
    expect((await Conversation.open(engine, location)).toJSON()).toEqual(chat.toJSON());
  };
  await fc.assert(fc.asyncProperty(fc.array(step, { minLength: 20, maxLength: 30 }), walk), { seed: 1, numRuns: 30 });
  expect([dropped > 5, kept > 5]).toEqual([true, true]);
});
