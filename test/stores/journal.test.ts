import { appendFileSync, cpSync, readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import fc from "fast-check";
import { expect, test, vi } from "vitest";
import { Conversation, fileStore, memoryStore, summarize } from "../../src";
import { scriptedEngine } from "../../src/testing";
import { failsWith, temporaryFolder } from "../support/engines";
import { runScript } from "../support/processes";
import { words } from "../support/random";

const talker = (options) => scriptedEngine(Array(3000).fill("a reply"), options);
const contents = ({ messages }) => messages.map(({ content }) => content);

async function storedFile(turns) {
  const folder = temporaryFolder();
  const location = { store: fileStore(folder), id: "c1" };
  const chat = await Conversation.create(talker(), location);
  for (let turn = 0; turn < turns; turn++) await chat.send(`turn ${turn}`);
  const path = join(
    folder,
    readdirSync(folder, { recursive: true }).find((name) => name.endsWith(".jsonl")),
  );
  return { folder, chat, path, open: () => Conversation.open(talker(), location) };
}

test("a turn writes only itself, as a readable line that only its owner can read", async () => {
  const { chat, path } = await storedFile(200);
  const before = readFileSync(path, "utf8");
  await chat.send("the last turn");
  const added = readFileSync(path, "utf8").slice(before.length);
  expect(added.length).toBeLessThan(700);
  expect(JSON.parse(added).data.messages.map(({ content }) => content)).toEqual(["the last turn", "a reply"]);
  if (process.platform !== "win32") expect(statSync(path).mode & 0o777).toBe(0o600);
});

test("if the store fails, the turn fails, and memory and store agree", async () => {
  const store = memoryStore();
  const { append } = store;
  const chat = await Conversation.create(talker(), { store, id: "c1" });
  vi.spyOn(store, "append")
    .mockRejectedValueOnce(new Error("down"))
    .mockImplementationOnce((...args) => append(...args).then(() => Promise.reject(new Error("the answer was lost"))));
  await expect(chat.send("lost")).rejects.toEqual(failsWith("STORE_FAILED", /down/));
  await chat.send("arrived");
  await chat.send("later");
  expect(contents(chat)).toEqual(["arrived", "a reply", "later", "a reply"]);
  expect((await Conversation.open(talker(), { store, id: "c1" })).toJSON()).toEqual(chat.toJSON());
});

test("state, clearing, checkouts and deletion are stored", async () => {
  const location = { store: memoryStore(), id: "c1", owner: "u" };
  const chat = await Conversation.create(talker(), location);
  await chat.send("one");
  await chat.clear();
  await chat.send("two");
  await chat.checkout(chat.messages[0].id);
  chat.state.step = 2;
  await chat.saveState();
  const opened = await Conversation.open(talker(), location);
  expect([contents(opened), opened.state]).toEqual([["two"], { step: 2 }]);
  expect(await Conversation.delete(talker(), location)).toBe(true);
  await expect(chat.send("three")).rejects.toEqual(failsWith("NOT_FOUND"));
});

test("a summary written in idle time is stored, and is no conflict for another process", async () => {
  const write = vi.fn(() => "gist");
  const engine = talker({ contextSize: 300 });
  const location = { store: memoryStore(), id: "c1", window: summarize({ write, maxTokens: 5 }) };
  const chat = await Conversation.create(engine, location);
  let other: Conversation;
  while (write.mock.calls.length === 0) {
    await chat.send(words(30, 1));
    other = await Conversation.open(engine, location);
    await engine.idle();
  }
  await (await Conversation.open(engine, location)).prefill();
  expect(write).toHaveBeenCalledTimes(1);
  await other.send("hi");
  expect(contents(await Conversation.open(engine, location)).at(-2)).toBe("hi");
});

test("a log saved with a BOM, CRLF and blank lines opens and goes on", async () => {
  const { chat, path, open } = await storedFile(3);
  writeFileSync(path, `\uFEFF${readFileSync(path, "utf8").replaceAll("\n", "\r\n\r\n").trimEnd()}`);
  const opened = await open();
  expect(opened.toJSON()).toEqual(chat.toJSON());
  await opened.send("more");
  expect((await open()).messages).toHaveLength(8);
});

test("a torn last line is passed over; damage anywhere else names its line", async () => {
  const { chat, path, open } = await storedFile(3);
  appendFileSync(path, '{"version":"abc","previous":"de');
  expect((await open()).messages).toHaveLength(6);
  await chat.send("after the crash");
  expect((await open()).messages).toHaveLength(8);
  const lines = readFileSync(path, "utf8").split("\n");
  for (const number of [4, 7]) {
    writeFileSync(path, lines.with(number - 1, lines[number - 1].replace('"messages":', '"messages"')).join("\n"));
    await expect(open()).rejects.toEqual(failsWith("DAMAGED", new RegExp(`line ${number}`)));
  }
});

test("a fuzzed log opens or gives a clear error", async () => {
  const { path, open } = await storedFile(3);
  const original = readFileSync(path);
  const edits = fc.array(fc.tuple(fc.nat(original.length - 1), fc.constantFrom(...Buffer.from('\n\0"{}[],:0a-\xff'))), {
    minLength: 1,
    maxLength: 3,
  });
  const survives = async (changes, length) => {
    const damaged = Buffer.from(original);
    for (const [offset, value] of changes) damaged[offset] = value;
    writeFileSync(path, damaged.subarray(0, length ?? undefined));
    await open().catch((error) => expect(["DAMAGED", "UNSUPPORTED"]).toContain(error.code));
  };
  await fc.assert(fc.asyncProperty(edits, fc.option(fc.nat(original.length)), survives), { seed: 1, numRuns: 1000 });
});

test("processes that append at once lose no turn", async () => {
  const { folder, open } = await storedFile(0);
  const writer = (name) =>
    runScript(`const engine = require("kvchat/testing").scriptedEngine([]);
      const chat = await kvchat.Conversation.open(engine, { store: kvchat.fileStore(${JSON.stringify(folder)}), id: "c1" });
      for (let n = 0; n < 100; ) {
        await chat.append({ role: "user", content: "${name}" + n }).then(() => n++, (error) => error.code === "CONFLICT" ? chat.reload() : Promise.reject(error));
      }`);
  expect((await Promise.all(["a", "b", "c"].map(writer))).map(({ stderr }) => stderr)).toEqual(["", "", ""]);
  const all = contents(await open());
  for (const name of "abc")
    expect(all.filter((text) => text[0] === name)).toEqual(Array.from({ length: 100 }, (_, n) => name + n));
});

test("processes that erase and append at once lose nothing, and bring nothing back", async () => {
  const { folder, open } = await storedFile(0);
  const writer = (name) =>
    runScript(`const engine = require("kvchat/testing").scriptedEngine([]);
      const chat = await kvchat.Conversation.open(engine, { store: kvchat.fileStore(${JSON.stringify(folder)}), id: "c1" });
      const retrying = (call) => call().catch((error) => error.code === "CONFLICT" ? chat.reload().then(() => retrying(call)) : Promise.reject(error));
      for (let n = 0; n < 40; n++) {
        const [doomed] = await retrying(() => chat.append(["doomed", "${name}" + n].map((content) => ({ role: "user", content }))));
        await retrying(() => chat.erase(doomed.id));
      }`);
  expect((await Promise.all(["a", "b", "c"].map(writer))).map(({ stderr }) => stderr)).toEqual(["", "", ""]);
  const expected = [..."abc"].flatMap((name) => Array.from({ length: 40 }, (_, n) => name + n));
  expect(contents(await open()).sort()).toEqual(expected.sort());
  expect(readdirSync(join(folder, "staged"))).toEqual([]);
});

test("a log of format version 1 opens whole", async () => {
  const folder = temporaryFolder();
  cpSync(join(__dirname, "../fixtures/file-store-v1"), folder, { recursive: true });
  const chat = await Conversation.open(talker(), { store: fileStore(folder), id: "fixture", owner: "u42" });
  expect(JSON.parse(JSON.stringify(chat))).toEqual(
    JSON.parse(readFileSync(join(__dirname, "../fixtures/conversation-v1.json"), "utf8")),
  );
});

test("a prefill that races with clear leaves a log that opens", async () => {
  const location = { store: memoryStore(), id: "c1" };
  const engine = talker({ contextSize: 100 });
  const chat = await Conversation.create(engine, location);
  await chat.append(
    Array.from({ length: 20 }, (_, i) => ({ role: i % 2 ? "assistant" : "user", content: words(20, i) })),
  );
  await Promise.all([chat.prefill(), chat.clear()]);
  expect((await Conversation.open(engine, location)).messages).toEqual([]);
});

test("a write that could not be flushed fails, though it can be read back", async () => {
  const store = memoryStore();
  const chat = await Conversation.create(talker(), { store });
  const { append } = store;
  store.append = async (...args) => {
    await append(...args);
    throw Object.assign(new Error("EIO"), { syscall: "fdatasync" });
  };
  await expect(chat.send("hi")).rejects.toMatchObject({ code: "STORE_FAILED" });
});

test("a memory store past maxBytes deletes what was written longest ago", async () => {
  const store = memoryStore({ maxBytes: 2500 });
  for (const id of ["a", "b", "c"])
    await store.append({ id }, null, { version: "1", data: { text: "x".repeat(1000) } });
  expect((await store.list()).conversations.map(({ id }) => id).sort()).toEqual(["b", "c"]);
});
