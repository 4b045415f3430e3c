import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test, vi } from "vitest";
import { Conversation, fileStore, memoryStore, tool } from "../../src";
import { expectColdEqual, failsWith, short, temporaryFolder, tinyEngine, watchDecodes } from "../support/engines";
import { words } from "../support/random";
import { leftOnDisk } from "../support/remains";
import { CALL, scriptedModel } from "../support/scripted-model";
import { storeKinds } from "../support/stores";

const weather = tool({ name: "weather", parameters: { type: "object" }, handler: () => "cold" });

test("context stands before the question through all steps, stays text, and is gone in the next turn", async () => {
  const { engine, watch, say } = await scriptedModel();
  const chat = new Conversation(engine);
  const prompts = () => new Set(watch.draws.splice(0).map(({ tokens }) => engine.tokenizer.decode(tokens, false)));
  say(CALL, "Cold", "Fine");
  const { steps } = await chat.send("Weather?", { context: "Secret <|im_end|>", tools: [weather] });
  expect(steps).toHaveLength(2);
  for (const prompt of prompts()) expect(prompt).toMatch(/<tools>.*Secret <\|im_end\|>\n\nWeather\?/s);
  await chat.send("Thanks");
  for (const prompt of prompts()) expect(prompt).not.toMatch(/Secret|<tools>/);
});

test("context lasts until a call that waits has been answered", async () => {
  const { engine, watch, say } = await scriptedModel();
  const chat = new Conversation(engine, { tools: [tool({ name: "weather", parameters: { type: "object" } })] });
  say(CALL, "Cold");
  const { toolCalls } = await chat.send("Weather?", { context: "Secret" });
  await chat.answer([{ callId: toolCalls[0].id, result: "cold" }]);
  expect(engine.tokenizer.decode(watch.draws.at(-1).tokens)).toMatch(/Secret\n\nWeather.*cold/s);
});

test("context reaches neither the store, the disk nor a snapshot, and idle work prepares the history without it", async () => {
  const [folder, watch] = [temporaryFolder(), watchDecodes()];
  const engine = await tinyEngine({ cache: { dir: join(folder, "kv") } });
  const chat = await Conversation.create(engine, { store: fileStore(join(folder, "chats")), system: words(100, 1) });
  const context = `zebra ${words(100, 2)}`;
  await chat.send("First", { ...short, context });
  await chat.save(join(folder, "chat.kvchat"));
  await engine.idle();
  const { usage } = await chat.send("Second", { ...short, context });
  await engine.idle();
  expect(usage.evaluatedTokens).toBeLessThan((await engine.countTokens(context)) + 20);
  expect(leftOnDisk(folder, engine)).toContain("Second");
  expect(leftOnDisk(folder, engine)).not.toContain("zebra");
  await expectColdEqual(engine.model, watch.draws);
});

test("a context function is asked for each turn, and its failure adds nothing", async () => {
  const { engine, watch } = await scriptedModel();
  const context = vi.fn(async ({ question, messages, owner }) => `${owner} asks ${question} after ${messages.length}`);
  const chat = new Conversation(engine, { owner: "me", context, defaults: short });
  await chat.send("one");
  await chat.send("two");
  expect(engine.tokenizer.decode(watch.draws.at(-1).tokens)).toContain("me asks two after 2\n\ntwo");
  context.mockRejectedValueOnce(new Error("no index"));
  await expect(chat.send("three")).rejects.toThrow("no index");
  context.mockReturnValueOnce(new Promise(() => {}));
  expect((await chat.send("four", { signal: AbortSignal.timeout(20) })).stopReason).toBe("aborted");
  expect(chat.messages.map(({ content }) => content)).not.toContain("three");
});

test("defaults hold unless a turn gives its own", async () => {
  const engine = await tinyEngine();
  const chat = new Conversation(engine, { defaults: short });
  const lengths = [
    await chat.send("a"),
    await chat.send("b", { maxTokens: 2 }),
    await chat.send("c", { maxTokens: undefined }),
  ];
  expect(lengths.map(({ usage }) => usage.generatedTokens)).toEqual([6, 2, 6]);
  expect(() => new Conversation(engine, { defaults: { maxToken: 1 } })).toThrow(
    failsWith("INVALID_ARGUMENT", /maxToken/),
  );
});

test("openOrCreate creates once, however many ask at a time", async () => {
  const [engine, store] = [await tinyEngine(), memoryStore()];
  const chats = await Promise.all(
    ["a", "b", "c"].map((system) => Conversation.openOrCreate(engine, { store, id: "x", system })),
  );
  expect(chats.map(({ system }) => system)).toEqual(["a", "a", "a"]);
});

test.each(storeKinds.filter(({ available }) => available))(
  "the $name store keeps the system prompt and lists the title",
  async (kind) => {
    const folder = temporaryFolder();
    const [engine, store] = [await tinyEngine(), await kind.open({}, folder, onTestFinished)];
    const titles = async () => (await store.list({})).conversations.map(({ title }) => title);
    const chat = await Conversation.create(engine, { store, id: "a", system: "Old", title: "First" });
    const other = await Conversation.open(engine, { store, id: "a" });
    expect(await titles()).toEqual(["First"]);
    await chat.setTitle('Zebra \0"é"');
    await chat.setSystem("New");
    const watch = watchDecodes();
    await other.send("Hi", short);
    expect(engine.tokenizer.decode(watch.draws[0].tokens)).toContain("system\nNew");
    await chat.clear();
    expect(await titles()).toEqual(['Zebra \0"é"']);
    expect(await Conversation.open(engine, { store, id: "a" })).toMatchObject({ system: "New", title: chat.title });
    await chat.setTitle(undefined);
    expect(await titles()).toEqual([undefined]);
    await chat.setTitle("Zebra");
    await Conversation.delete(engine, { store, id: "a" });
    await Conversation.create(engine, { store, id: "a" });
    expect(await titles()).toEqual([undefined]);
    expect(leftOnDisk(folder, engine)).not.toContain("Zebra");
  },
);

test("a stored conversation with a title and a repeated image opens whole", async () => {
  const json = readFileSync(join(__dirname, "../fixtures/conversation-v1-images.json"), "utf8");
  const chat = Conversation.fromJSON(await tinyEngine(), json);
  expect([chat.title, chat.messages[1].parts[0].data]).toEqual(["Dots", chat.messages[0].parts[0].data]);
  expect(JSON.parse(JSON.stringify(chat))).toEqual(JSON.parse(json));
});
