import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { CreateBucketCommand, S3Client } from "@aws-sdk/client-s3";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { Conversation, fileStore, memoryStore, recall, truncateHead } from "../../src";
import { folderBlobs } from "../../src/kv/blobs/folder";
import { s3Cache } from "../../src/kv/blobs/s3";
import { sqliteStore } from "../../src/stores/sqlite";
import { scriptedEngine } from "../../src/testing";
import { complete } from "../../src/turn/whole-history/complete";
import {
  expectColdEqual,
  failsWith,
  MEMORY_KINDS,
  short,
  temporaryFolder,
  tinyEngine,
  watchDecodes,
} from "../support/engines";
import { runScript } from "../support/processes";
import { words } from "../support/random";
import { randomModel } from "../support/random-model";
import { filesUnder, leftOnDisk, readable, watchMemory } from "../support/remains";
import { s3Settings, uniqueName } from "../support/services";
import { openSqlite, storeKinds } from "../support/stores";

const SECRET = /SECRET/;
const card = "My card is SECRET4242";
const system = words(100, 0);
const held = ({ usage }) => usage.promptTokens + usage.generatedTokens - 1;

/** One sequence, so that whatever is not in use moves to the RAM tier. */
async function setUp({ architecture = undefined, ttlMs = undefined, ...options } = {}) {
  const folder = temporaryFolder();
  const open = () => tinyEngine({ parallel: 1, cache: { dir: join(folder, "kv") }, ...options }, { architecture });
  const engine = await open();
  const inMemory = watchMemory(engine);
  const location = { store: fileStore(join(folder, "chats"), { ttlMs }), id: "c1", owner: "u" };
  const remains = () => leftOnDisk(folder, engine) + inMemory();
  const left = () => engine.idle().then(remains);
  return { folder, engine, open, location, remains, left };
}

describe.each(MEMORY_KINDS)("%s memory (%s)", (_kind, architecture) => {
  test("delete leaves nothing of a conversation, its forks or its own system prompt", async () => {
    const { folder, engine, location, remains, left } = await setUp({ architecture });
    const chat = await Conversation.create(engine, { ...location, system: "You serve Ms SECRETSON." });
    await chat.send(card, short);
    const fork = chat.fork();
    await fork.send("Give this a title", short);
    await fork.fork().send("A shorter one", short);
    expect(await left()).toMatch(/SECRETSON.*SECRET4242/s);
    expect(await Conversation.delete(engine, location)).toBe(true);
    expect(remains()).not.toMatch(SECRET);
    expect([filesUnder(folder), engine.stats().bytes]).toEqual([[], { live: 0, memory: 0 }]);
    const again = new Conversation(engine, { owner: "u", system: chat.system });
    expect((await again.send(card, short)).usage.cachedTokens).toBe(0);
  });

  test("another conversation that shares its head and its first words stays warm and exact, after a restart too", async () => {
    const { engine, open, location, left } = await setUp({ architecture });
    await (await Conversation.create(engine, { ...location, system })).send(`${words(30, 1)} ${card}`, short);
    const other = await Conversation.create(engine, { ...location, id: "c2", system });
    const first = await other.send(`${words(30, 1)} and no more`, short);
    await new Conversation(engine).send("Takes the sequence", short);
    await Conversation.delete(engine, location);
    expect(await left()).not.toMatch(SECRET);
    const watch = watchDecodes();
    const copy = other.fork();
    expect((await copy.send("next", short)).usage.cachedTokens).toBeGreaterThanOrEqual(held(first));
    const reopened = await Conversation.open(await open(), { ...location, id: "c2" });
    expect((await reopened.send("next", short)).usage.cachedTokens).toBeGreaterThanOrEqual(held(first));
    await expectColdEqual(engine.model, watch.draws);
  });

  test("erase and clear leave nothing, and what came before stays warm and exact", async () => {
    const { engine, location, left } = await setUp({ architecture });
    const chat = await Conversation.create(engine, { ...location, system });
    const first = await chat.send(words(40, 1), short);
    await engine.idle();
    await chat.send(card, short);
    await chat.fork().send("Give this a title", short);
    await chat.send("Thanks", short);
    expect(await left()).toMatch(SECRET);
    await chat.erase(chat.messages[2].id);
    expect(await left()).not.toMatch(SECRET);
    const watch = watchDecodes();
    expect((await chat.send(card, short)).usage.cachedTokens).toBeGreaterThanOrEqual(held(first));
    await chat.clear();
    expect(await left()).not.toMatch(SECRET);
    expect((await chat.send("hello", short)).usage.cachedTokens).toBeGreaterThanOrEqual(100);
    expect((await Conversation.open(engine, location)).toJSON()).toEqual(chat.toJSON());
    await expectColdEqual(engine.model, watch.draws);
  });
});

test("a shared system prompt goes with the last conversation that uses it, in whichever process", async () => {
  const { folder, engine, open, location } = await setUp();
  for (const owner of ["a", "b"])
    await (await Conversation.create(engine, { ...location, owner, system: card })).send("hi", short);
  await engine.dispose();
  const later = await open();
  await Conversation.delete(later, { ...location, owner: "a" });
  expect(leftOnDisk(join(folder, "kv"), later)).toMatch(SECRET);
  await Conversation.delete(later, { ...location, owner: "b" });
  expect(filesUnder(folder)).toEqual([]);
});

test("a fork's reply that is under way finishes, and leaves nothing", async () => {
  const { engine, location, left } = await setUp();
  const chat = await Conversation.create(engine, location);
  await chat.send(card, short);
  const title = chat.fork().send("Give this a title", { ...short, maxTokens: 300 });
  await title[Symbol.asyncIterator]().next();
  await Conversation.delete(engine, location);
  expect((await title).stopReason).toBe("maxTokens");
  await chat.prefill("An object that still has the messages");
  expect(await left()).not.toMatch(SECRET);
});

test("a fork that goes on after its original was deleted writes nothing to disk", async () => {
  const { folder, engine, location } = await setUp();
  const chat = await Conversation.create(engine, location);
  await chat.send(card, short);
  const fork = chat.fork();
  const turns = [fork.send("one", { ...short, maxTokens: 200 }), fork.send("two", short)];
  await Conversation.delete(engine, location);
  await Promise.all([...turns, chat.fork().send("three", short), fork.fork().send("four", short)]);
  await engine.idle();
  expect(filesUnder(folder)).toEqual([]);
});

test("every engine of the process drops the text, and shifted cells do not outlive an erased message", async () => {
  const { engine, location } = await setUp({ cache: {}, contextSize: 400 });
  const chat = await Conversation.create(engine, { ...location, system, window: truncateHead({ kv: "shift" }) });
  for (let turn = 0; turn < 9; turn++) await chat.send(turn === 0 ? card : words(30, turn), short);
  await chat.erase(chat.messages[0].id);
  const watch = watchDecodes();
  await chat.send("hi", { ...short, maxTokens: 1 });
  await expectColdEqual(engine.model, watch.draws);
  await new Conversation(engine).send("Takes the sequence", short);
  await Conversation.delete(await tinyEngine(), location);
  expect(engine.stats().bytes.memory).toBe(0);
});

test.each([1, 4])(
  "clearing a fork or a restored snapshot, or deleting a stored copy, leaves the original warm (%i live)",
  async (parallel) => {
    const { engine, location, left } = await setUp({ cache: {}, parallel });
    const chat = new Conversation(engine, { system, owner: "u" });
    const first = await chat.send("hello", short);
    const fork = chat.fork();
    await fork.send(card, short);
    await (await Conversation.create(engine, { ...location, from: chat })).send(card, short);
    await fork.clear();
    const path = join(temporaryFolder(), "chat.kvchat");
    await Conversation.fromJSON(scriptedEngine([]), chat.toJSON()).save(path);
    await (await Conversation.restore(engine, path)).clear();
    await Conversation.delete(engine, location);
    expect(await left()).not.toMatch(SECRET);
    expect((await chat.send("more", short)).usage.cachedTokens).toBeGreaterThanOrEqual(held(first));
  },
);

test("deleteOwner takes stored, unstored and whole-history chats, and nobody else's", async () => {
  const { engine, location, left } = await setUp();
  const { store } = location;
  for (const id of ["c1", "c2"])
    await (await Conversation.create(engine, { ...location, id, system })).send(card, short);
  await new Conversation(engine, { owner: "u", system: card }).send("hi", short);
  await complete(engine, { ...short, owner: "u", prefix: card, messages: [{ role: "user", content: card }] });
  const other = await Conversation.create(engine, { ...location, owner: "v", system });
  const first = await other.send("hello", short);
  await engine.idle();
  expect(await Conversation.deleteOwner(engine, { store, owner: "u" })).toBe(2);
  expect(await left()).not.toMatch(SECRET);
  expect((await other.send("more", short)).usage.cachedTokens).toBeGreaterThanOrEqual(held(first));
  await expect(Conversation.deleteOwner(engine, { store })).rejects.toEqual(failsWith("INVALID_ARGUMENT", /owner/));
});

test("expiry erases the store and the caches unasked, but not a conversation that goes on", async () => {
  const { engine, location, remains, left } = await setUp({ ttlMs: 600 });
  const [expiring, lasting] = await Promise.all(
    ["c1", "c2"].map((id) => Conversation.create(engine, { ...location, id, system })),
  );
  let last = await lasting.send(words(50, 1), short);
  await expiring.send(card, short);
  await expiring.fork().send("Give this a title", short);
  expect(await left()).toMatch(SECRET);
  for (let turn = 0; turn < 5; turn++) {
    await setTimeout(200);
    const reply = await lasting.send("again", short);
    expect(reply.usage.cachedTokens).toBeGreaterThanOrEqual(held(last));
    last = reply;
  }
  await vi.waitFor(() => expect(remains()).not.toMatch(SECRET), 5000);
  await vi.waitFor(() => expect(engine.stats().bytes).toEqual({ live: 0, memory: 0 }), 5000);
});

test("what expired while no process ran is erased by the next", async () => {
  const { folder, engine, open, location, left } = await setUp({ ttlMs: 600 });
  await (await Conversation.create(engine, { ...location, system: card })).send(card, short);
  expect(await left()).toMatch(SECRET);
  await engine.dispose();
  await setTimeout(700);
  expect(filesUnder(join(folder, "kv"))).not.toEqual([]);
  await open();
  await vi.waitFor(() => expect(filesUnder(folder)).toEqual([]), 5000);
});

test.each(["delete", "deleteOwner", "clear", "erase"])(
  "%s takes the messages though the cache is dead, says so, and is finished by a retry wherever it stopped",
  async (method) => {
    for (let healthyCalls = 0, isDone = false; !isDone; healthyCalls++) {
      const dir = temporaryFolder();
      const folder = folderBlobs(dir, 1e9);
      let allowance = Infinity;
      const flaky =
        (call) =>
        (...args) =>
          allowance-- > 0 ? call(...args) : Promise.reject(new Error("down"));
      const blobs = { ...folder, list: flaky(folder.list), get: flaky(folder.get), delete: flaky(folder.delete) };
      const engine = await tinyEngine({ cache: { blobs } });
      const location = { store: memoryStore(), id: "c1", owner: "u" };
      const { store } = location;
      const chat = await Conversation.create(engine, {
        ...location,
        system: method.startsWith("delete") ? card : system,
      });
      await chat.send(card, short);
      await chat.fork().send("Give this a title", short);
      await engine.idle();
      const [{ id }] = chat.messages;
      const call = {
        delete: () => Conversation.delete(engine, location),
        deleteOwner: () => Conversation.deleteOwner(engine, { store, owner: "u" }),
        clear: () => chat.clear(),
        erase: () => chat.erase(id),
      }[method];
      allowance = healthyCalls;
      const error = await call().then(
        () => undefined,
        (reason) => reason,
      );
      isDone = error === undefined;
      if (error || healthyCalls === 0) expect(error).toEqual(failsWith("STORE_FAILED", /messages are gone.*down/));
      expect(JSON.stringify(await store.read(location))).not.toMatch(SECRET);
      allowance = Infinity;
      if (error) await call();
      await engine.idle();
      expect(leftOnDisk(dir, engine)).not.toMatch(SECRET);
      await engine.dispose();
    }
  },
);

test("a write that lands after the erasure is taken back", async () => {
  const dir = temporaryFolder();
  const folder = folderBlobs(dir, 1e9);
  const put = vi.fn((key, parts) => setTimeout(parts.length > 1 ? 100 : 0).then(() => folder.put(key, parts)));
  const engine = await tinyEngine({ cache: { blobs: { ...folder, put } } });
  const location = { store: memoryStore(), id: "c1" };
  await (await Conversation.create(engine, { ...location, system: card })).send(card, short);
  await vi.waitFor(() => expect(put.mock.lastCall[1].length).toBeGreaterThan(1), { interval: 1 });
  await Conversation.delete(engine, location);
  await setTimeout(150);
  expect(filesUnder(dir)).toEqual([]);
});

test.runIf(process.env.KVCHAT_TEST_S3)("on S3, too, nothing is left", async () => {
  const [bucket, client] = [uniqueName(), new S3Client(s3Settings)];
  await client.send(new CreateBucketCommand({ Bucket: bucket }));
  const blobs = s3Cache(client, { bucket });
  const { engine, location } = await setUp({ cache: { blobs } });
  const all = async () =>
    Promise.all((await blobs.list()).map(async ({ key }) => readable(await blobs.get(key), engine)));
  for (const id of ["c1", "c2"]) {
    const chat = await Conversation.create(engine, { ...location, id, system });
    await chat.send(id === "c1" ? card : "hello", short);
    await chat.fork().send("Give this a title", short);
  }
  await engine.idle();
  expect((await all()).join()).toMatch(SECRET);
  await Conversation.delete(engine, location);
  expect((await all()).join()).toSatisfy((text) => !SECRET.test(text) && text.includes(system));
  await Conversation.deleteOwner(engine, { store: location.store, owner: "u" });
  expect(await all()).toEqual([]);
});

test("no memo keeps the text: it is nowhere on the heap", async () => {
  const { stdout, stderr } = await runScript(`const { Conversation, loadEngine, memoryStore, recall } = kvchat;
    const engine = await loadEngine(${JSON.stringify(await randomModel())}, { contextSize: 512, threads: 1 });
    const secret = () => Buffer.from([83, 69, 67, 82, 69, 84, 52, 50]).toString();
    const isOnHeap = async () => {
      /x/.test("x"); // The last text that a regular expression matched is kept.
      return (await require("node:stream/consumers").buffer(require("node:v8").getHeapSnapshot())).includes(Buffer.from([83, 69, 67, 82, 69, 84, 52, 50]));
    };
    const store = memoryStore();
    const window = recall({ embed: (texts) => texts.map(({ length }) => [1, length]) });
    const talk = async () => {
      const chat = await Conversation.create(engine, { store, id: "c1", owner: "u", window });
      for (let turn = 0; turn < 25; turn++) await chat.send(secret() + " " + turn, { maxTokens: 2 });
      await require("kvchat/ai-sdk").kvchat(engine, { owner: "u" }).doGenerate({ prompt: [{ role: "user", content: secret() }], maxOutputTokens: 2 });
      await engine.idle();
    };
    await talk();
    const before = await isOnHeap();
    await Conversation.deleteOwner(engine, { store, owner: "u" });
    console.log(before, await isOnHeap());`);
  expect([stdout, stderr]).toEqual(["true false\n", ""]);
});

test("vectors that a policy remembers go too", async () => {
  const embed = vi.fn((texts) => texts.map(({ length }) => [1, length]));
  const options = { store: memoryStore(), id: "c1", window: recall({ embed }) };
  const engine = scriptedEngine(Array(9).fill("ok"), { contextSize: 100 });
  const timesEmbedded = async (id) => {
    const chat = await Conversation.create(engine, { ...options, id });
    for (const text of [card, words(60, 1), words(60, 2)]) await chat.send(text);
    return embed.mock.calls.flat(2).filter((text) => text === card).length;
  };
  expect([await timesEmbedded("c1"), await timesEmbedded("c2")]).toEqual([1, 1]);
  await Conversation.delete(engine, { store: options.store, id: "c2" });
  expect(await timesEmbedded("c3")).toBe(2);
});

for (const { name, available, open } of storeKinds) {
  test.runIf(available)(
    `the ${name} store keeps no byte of what was erased, cleared, deleted or has expired`,
    async () => {
      const folder = temporaryFolder();
      const store = await open({ ttlMs: 1000 }, folder, onTestFinished);
      const engine = scriptedEngine(Array(99).fill("ok"));
      const removals = {
        erase: (chat) => chat.erase(chat.messages[0].id),
        clear: (chat) => chat.clear(),
        delete: ({ id }) => Conversation.delete(engine, { store, id }),
        expiry: () => vi.waitFor(async () => expect(await everything()).not.toMatch(SECRET), 5000),
      };
      const everything = async () => leftOnDisk(folder, { tokenizer: { decode: () => "" } }) + (await store.dump?.());
      for (const [id, remove] of Object.entries(removals)) {
        const chat = await Conversation.create(engine, { store, id });
        await chat.send(`${card} ${words(2000, 1)} ${card}`);
        await chat.send("more");
        if (name !== "memory") expect(await everything()).toMatch(SECRET);
        await remove(chat);
        expect(await everything()).not.toMatch(SECRET);
      }
    },
  );
}

test("nor does SQLite's write-ahead log", async () => {
  const folder = temporaryFolder();
  const database = openSqlite(join(folder, "chats.db"));
  onTestFinished(() => database.close());
  database.exec("PRAGMA journal_mode = WAL");
  const { engine, location } = await setUp();
  const chat = await Conversation.create(engine, { ...location, store: sqliteStore(database) });
  await chat.send(card, short);
  expect(leftOnDisk(folder, engine)).toMatch(SECRET);
  await chat.clear();
  expect(leftOnDisk(folder, engine)).not.toMatch(SECRET);
});

test("a process whose conversation was erased by another drops its own copies when it finds out", async () => {
  const { folder, engine, location, left } = await setUp();
  const chat = await Conversation.create(engine, location);
  await chat.send(card, short);
  await runScript(`const location = { store: kvchat.fileStore(${JSON.stringify(join(folder, "chats"))}), id: "c1", owner: "u" };
    await (await kvchat.Conversation.open(require("kvchat/testing").scriptedEngine([]), location)).clear();`);
  expect(await left()).toMatch(SECRET);
  await expect(chat.send("more", short)).rejects.toEqual(failsWith("CONFLICT"));
  expect(await left()).not.toMatch(SECRET);
});
