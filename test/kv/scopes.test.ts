import { join } from "node:path";
import { HumanMessage } from "@langchain/core/messages";
import { RunnableLambda } from "@langchain/core/runnables";
import { expect, test } from "vitest";
import { Conversation, memoryStore, truncateHead } from "../../src";
import { ChatKvchat } from "../../src/adapters/langchain";
import { writeSnapshot } from "../../src/kv/snapshot-file";
import { complete } from "../../src/turn/whole-history/complete";
import { expectColdEqual, MEMORY_KINDS, short, temporaryFolder, tinyEngine, watchDecodes } from "../support/engines";
import { words } from "../support/random";
import { model, serve } from "../support/serve";
import { readSnapshot } from "../support/snapshots";
import { templateNamed } from "../support/templates";

const system = words(100, 0);
const secret = words(40, 9);
const cached = async (reply) => (await reply).usage.cachedTokens;
const user = (content) => ({ role: "user", content });
/** Right for ever more words, and then wrong or cut short. */
const guesses = [1, 10, 39].flatMap((count) => ["", " wrong"].map((end) => secret.split(" ", count).join(" ") + end));

test("conversations without an owner share their system prompt and nothing else, but with their forks and copies", async () => {
  const engine = await tinyEngine({ cache: { dir: temporaryFolder() } });
  const store = memoryStore();
  const chat = await Conversation.create(engine, { store, id: "c1", system });
  const { usage } = await chat.send(secret, short);
  const miss = await cached(new Conversation(engine, { system }).send("unrelated", short));
  expect([miss > 100, await cached(new Conversation(engine, { system }).send(secret, short))]).toEqual([true, miss]);
  await engine.idle();
  const sameId = await Conversation.create(engine, { store: memoryStore(), id: "c1", system });
  expect(await cached(sameId.send(secret, short))).toBe(miss);

  const fork = chat.fork();
  const relatives = [
    fork,
    Conversation.fromJSON(engine, JSON.stringify(chat)),
    Conversation.fromJSON(engine, JSON.stringify(fork)),
    await Conversation.open(engine, { store, id: "c1" }),
    await Conversation.create(engine, { store, from: fork }).then(({ id }) => Conversation.open(engine, { store, id })),
  ];
  for (const relative of relatives)
    expect(await cached(relative.send("more", short))).toBeGreaterThan(usage.promptTokens);
});

const NO_MARKUP = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}assistant:";

test.each([
  ...MEMORY_KINDS.map(([, architecture]) => [architecture, "ChatML", {}]),
  ["llama", "the RAM tier", { parallel: 1 }],
  ["llama", "Qwen3's template", { chatTemplate: templateNamed("Qwen-Qwen3-0.6B") }],
  ["llama", "a template without markup", { chatTemplate: NO_MARKUP }],
  ["llama", "shifting", {}, truncateHead({ kv: "shift" })],
])(
  "a whole history without an owner learns nothing from a guess (%s, %s)",
  async (architecture, _name, options, window) => {
    const opening = [{ role: "system", content: system }, user("Hi"), { role: "assistant", content: "Hello!" }];
    const places = [
      (text) => [{ role: "system", content: text }, user("Hi")],
      (text) => [opening[0], user(text)],
      (text) => [...opening, user(text)],
      (text) => [...opening, user(text), opening[2], user("And?")],
      (text) => [...opening.slice(0, 2), { role: "assistant", content: text }, user("And?")],
    ];
    const watch = watchDecodes();
    for (const place of places) {
      const engine = await tinyEngine(options, { architecture });
      const ask = async (text) => {
        // Work ahead leaves checkpoints, so counts are comparable only once it has finished.
        await engine.idle();
        return cached(complete(engine, { ...short, maxTokens: 1, window, messages: place(text) }));
      };
      await ask(secret);
      await ask("Makes every guess the second of its kind");
      const miss = await ask("unrelated");
      for (const guess of guesses) expect(await ask(guess)).toBe(miss);
      await expectColdEqual(engine.model, watch.draws.slice(-2));
    }
  },
);

test.each(["google-gemma-2-2b-it", "mistralai-Mistral-Nemo-Instruct-2407"])(
  "nor from a guess given as a system prompt, which %s puts in a user's turn",
  async (name) => {
    const markup = [["<start_of_turn>", "<end_of_turn>", "[INST]", "[/INST]"], []];
    const engine = await tinyEngine({ chatTemplate: templateNamed(name) }, { markup });
    const victim = secret.replace(/ /g, (space, at) => (at % 3 ? space : "\n\n"));
    await complete(engine, { ...short, messages: [user(victim)] });
    const seen = [];
    for (const { index } of [...victim.matchAll(/\s+/g)].slice(2, 12)) {
      const messages = [{ role: "system", content: victim.slice(0, index) }, user("x")];
      seen.push(await cached(complete(engine, { ...short, messages })));
      await complete(engine, { ...short, messages: [user(victim)] });
    }
    expect(Math.max(...seen)).toBeLessThan(4);
  },
);

test("with an owner, it reuses part of a message, and without one a whole message", async () => {
  const engine = await tinyEngine();
  const ask = (owner, text) => cached(complete(engine, { ...short, owner, messages: [user(text)] }));
  await Promise.all([ask("u", secret), ask(undefined, secret)]);
  expect([(await ask("u", `${secret} more`)) > 40, (await ask(undefined, secret)) > 40]).toEqual([true, true]);
});

test.each([[[]], [["key"]]])(
  "the server with the keys %j is one owner, which user and safety_identifier narrow",
  async (keys) => {
    const client = (await serve({}, keys)).clientFor("key");
    const callers = {
      chat: async (fields, content) =>
        (await client.chat.completions.create({ model, max_tokens: 1, messages: [user(content)], ...fields })).usage
          .prompt_tokens_details.cached_tokens,
      responses: async (fields, input) =>
        (await client.responses.create({ model, max_output_tokens: 1, input, ...fields })).usage.input_tokens_details
          .cached_tokens,
    };
    for (const [name, ask] of Object.entries(callers)) {
      for (const fields of [
        {},
        { user: "a" },
        { user: "b" },
        { safety_identifier: "c" },
        { user: "a", safety_identifier: "d" },
      ]) {
        expect(await ask(fields, `${name} ${secret}`)).toBeLessThan(8);
        expect(await ask(fields, `${name} ${secret} more`)).toBeGreaterThan(40);
      }
    }
  },
);

test("LangChain's configurable.owner reaches the model, also from within a chain", async () => {
  const chatModel = new ChatKvchat({ engine: await tinyEngine(), settings: { maxTokens: 1 } });
  const agent = RunnableLambda.from((text, config) => chatModel.invoke([new HumanMessage(text)], config));
  const ask = async (runnable, owner, text) =>
    (await runnable.invoke(text, { configurable: { owner } })).usage_metadata.input_token_details.cache_read;
  for (const [owner, runnable] of Object.entries({
    a: chatModel,
    b: agent,
    c: chatModel.withConfig({ tags: ["x"] }),
  })) {
    expect(await ask(runnable, owner, secret)).toBeLessThan(8);
    expect(await ask(runnable, owner, `${secret} more`)).toBeGreaterThan(40);
  }
});

test.each([undefined, "u"])("a forged snapshot harms nobody else, not even its namesake (owner: %s)", async (owner) => {
  const [path, dir] = [join(temporaryFolder(), "chat.kvchat"), temporaryFolder()];
  const location = { store: memoryStore(), id: "c1", owner };
  const maker = await Conversation.create(await tinyEngine(), { ...location, system });
  await maker.send(secret, short);
  await maker.save(path);
  const { conversation, kv } = await readSnapshot(path);
  for (const { data } of kv.segments) data.fill(0, data.length - 2000);
  await writeSnapshot(path, conversation, kv);

  const engine = await tinyEngine({ cache: { dir } });
  const watch = watchDecodes();
  const forged = await Conversation.restore(engine, path);
  const copy = await Conversation.create(engine, { store: location.store, from: forged });
  for (const chat of [forged, forged.fork(), copy]) expect(await cached(chat.send("more", short))).toBeGreaterThan(140);
  await expect(expectColdEqual(engine.model, watch.draws)).rejects.toThrow();
  await engine.idle();

  const restarted = await tinyEngine({ cache: { dir } });
  const reopened = await Conversation.open(restarted, { ...location, id: copy.id });
  expect(await cached(reopened.send("again", short))).toBeGreaterThan(150);
  watch.draws = [];
  for (const each of [restarted, engine]) {
    await new Conversation(each, { system, owner: "other" }).send("hi", short);
    await (await Conversation.open(each, location)).fork().send("more", short);
    await Conversation.fromJSON(each, { ...conversation, seal: "x" }).send("more", short);
  }
  await expectColdEqual(engine.model, watch.draws);
});
