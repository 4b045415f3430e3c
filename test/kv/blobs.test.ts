import { spawn } from "node:child_process";
import { once } from "node:events";
import { readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout } from "node:timers/promises";
import { CreateBucketCommand, S3Client } from "@aws-sdk/client-s3";
import { Pool } from "pg";
import { expect, onTestFinished, test } from "vitest";
import { Conversation, memoryStore } from "../../src";
import { folderBlobs } from "../../src/kv/blobs/folder";
import { s3Cache } from "../../src/kv/blobs/s3";
import { postgresStore } from "../../src/stores/postgres";
import { expectColdEqual, MEMORY_KINDS, short, temporaryFolder, tinyEngine, watchDecodes } from "../support/engines";
import { root } from "../support/processes";
import { words } from "../support/random";
import { randomModel } from "../support/random-model";
import { s3Settings, uniqueName } from "../support/services";

const system = words(300, 0);
const files = (dir) =>
  readdirSync(dir, { recursive: true })
    .map((name) => join(dir, name))
    .filter((path) => statSync(path).isFile());
const bytesIn = (dir) => files(dir).reduce((sum, path) => sum + statSync(path).size, 0);
const length = ({ usage }) => usage.promptTokens + usage.generatedTokens - 1;

/** Each call is a new process's first and only turn. */
async function restartable(cache, model = {}) {
  const location = { store: memoryStore(), id: "c1", owner: "u" };
  await Conversation.create(await tinyEngine(), { ...location, system });
  const turn = async (text, options = {}) => {
    const engine = await tinyEngine({ cache }, { ...model, ...options });
    const reply = await (await Conversation.open(engine, location)).send(text, short);
    await engine.dispose();
    return reply;
  };
  return { location, turn };
}

test.each(MEMORY_KINDS)("%s memory (%s) resumes warm and exact from disk", async (_kind, architecture) => {
  const { turn } = await restartable({ dir: temporaryFolder() }, { architecture });
  const watch = watchDecodes();
  let previous = await turn("one");
  for (let count = 0; count < 4; count++) {
    const reply = await turn(words(20, count));
    expect(reply.usage.cachedTokens).toBe(length(previous));
    previous = reply;
  }
  await expectColdEqual((await tinyEngine({}, { architecture })).model, watch.draws);
});

test("a turn writes only its own tokens, and old windows are deleted", async () => {
  const dir = temporaryFolder();
  const engine = await tinyEngine({ cache: { dir } });
  const chat = new Conversation(engine, { system });
  const written = [];
  for (let count = 0; count < 60; count++) {
    await chat.send(words(20, count), short);
    await engine.idle();
    written.push(engine.stats().blobs.writtenBytes);
  }
  expect(written[5] - written[4]).toBeLessThan(50 * 600);
  expect(bytesIn(dir)).toBeLessThan(1.3 * 1024 * 600);
  expect(engine.stats().blobs).toMatchObject({ failures: 0, readBytes: 0 });
});

test("two engines that take turns, edit and regenerate stay warm and exact", async () => {
  const cache = { dir: temporaryFolder() };
  const location = { store: memoryStore(), id: "c1" };
  const engines = [await tinyEngine({ cache }), await tinyEngine({ cache: { ...cache, memoryBytes: 0 } })];
  await (await Conversation.create(engines[0], { ...location, system })).prefill();
  const watch = watchDecodes();
  for (let count = 0; count < 12; count++) {
    await Promise.all(engines.map((engine) => engine.idle()));
    const chat = await Conversation.open(engines[count % 2], location);
    const text = words(20, count);
    const reply = count % 3 === 2 ? chat.edit(chat.messages.at(-2).id, text, short) : chat.send(text, short);
    expect((await reply).usage.evaluatedTokens).toBeLessThan(36);
  }
  await expectColdEqual(engines[0].model, watch.draws);
});

test("a damaged segment or another model's is not used, and damage heals", async () => {
  const dir = temporaryFolder();
  const { turn } = await restartable({ dir });
  await turn("one");
  expect((await turn("two", { seed: 2 })).usage.cachedTokens).toBe(0);
  for (const path of files(dir).filter((each) => statSync(each).size > 2000))
    writeFileSync(path, readFileSync(path).fill(7, 2000, 2001));
  const cold = await turn("three");
  expect(cold.usage.cachedTokens).toBe(0);
  expect((await turn("four")).usage.cachedTokens).toBe(length(cold));
});

test("deleting a conversation frees its space; the budget holds; other files stay", async () => {
  const dir = temporaryFolder();
  writeFileSync(join(dir, "notes.txt"), "mine");
  const { location, turn } = await restartable({ dir });
  await turn(words(200, 1));
  const engine = await tinyEngine({ cache: { dir, diskBytes: 600_000 } });
  const before = bytesIn(dir);
  await Conversation.delete(engine, location);
  expect(before - bytesIn(dir)).toBeGreaterThan(200 * 512);
  expect(readdirSync(dir)).toEqual(["notes.txt"]);
  for (let seed = 0; seed < 12; seed++) {
    await new Conversation(engine).send(words(200, seed), short);
    await engine.idle();
    expect(bytesIn(dir)).toBeLessThanOrEqual(600_004);
  }
  expect(bytesIn(dir)).toBeGreaterThan(400_000);
  expect(readFileSync(join(dir, "notes.txt"), "utf8")).toBe("mine");
});

test.each([
  ["dead", () => Promise.reject(new Error("down"))],
  ["hanging", () => new Promise(() => {})],
])("a %s blob store costs time, never a turn", async (_name, call) => {
  const engine = await tinyEngine({
    cache: { blobs: { maxBytes: 1e9, list: call, get: call, put: call, delete: call } },
  });
  for (const system of ["one", "two", "three", "four", "five"]) {
    expect((await new Conversation(engine, { system }).send("hi", short)).stopReason).toBe("maxTokens");
  }
  const { failures, skipped, lastFailure } = engine.stats().blobs;
  expect([failures >= 3, skipped >= 2, lastFailure]).toEqual([true, true, expect.any(String)]);
});

test("blobs that are listed but cannot be read are counted as failures", async () => {
  const folder = folderBlobs(temporaryFolder(), 1e9);
  const { location, turn } = await restartable({ blobs: folder });
  await turn("one");
  const engine = await tinyEngine({ cache: { blobs: { ...folder, get: () => Promise.reject(new Error("denied")) } } });
  expect((await (await Conversation.open(engine, location)).send("two", short)).usage.cachedTokens).toBe(0);
  expect(engine.stats().blobs).toMatchObject({ failures: expect.toSatisfy((n) => n > 0), lastFailure: "denied" });
});

test("a slow read costs that turn alone: other reads, and every write, go on", async () => {
  const folder = folderBlobs(temporaryFolder(), 1e9);
  const { location, turn } = await restartable({ blobs: folder });
  const first = await turn("one");
  let stalls = 1;
  const list = async (...args) => setTimeout(stalls-- > 0 ? 300 : 0).then(() => folder.list(...args));
  const engine = await tinyEngine({ cache: { blobs: { ...folder, list } } });
  const unlucky = await Conversation.create(engine, { ...location, id: "c2", system: "Be brief." });
  const cold = await unlucky.send("hello", short);
  expect(
    (await (await Conversation.open(engine, location)).send("two", short)).usage.cachedTokens,
  ).toBeGreaterThanOrEqual(length(first));
  await engine.idle();
  expect(engine.stats().blobs).toMatchObject({ failures: 1, skipped: 0 });

  const reopened = await Conversation.open(await tinyEngine({ cache: { blobs: folder } }), { ...location, id: "c2" });
  expect((await reopened.send("again", short)).usage.cachedTokens).toBeGreaterThanOrEqual(length(cold));
});

const { KVCHAT_TEST_POSTGRES: postgres, KVCHAT_TEST_S3: s3 } = process.env;

test.runIf(postgres && s3)(
  "two processes sharing PostgreSQL and S3 take alternate turns, each paying for its own",
  async () => {
    const [bucket, tablePrefix] = [uniqueName(), uniqueName()];
    const [client, pool] = [new S3Client(s3Settings), new Pool({ connectionString: postgres })];
    onTestFinished(() => pool.end());
    await client.send(new CreateBucketCommand({ Bucket: bucket }));
    const blobs = s3Cache(client, { bucket });
    const engine = await tinyEngine({ cache: { blobs } });
    const location = { store: postgresStore(pool, { tablePrefix }), id: "c1", owner: "u" };
    await Conversation.create(engine, { ...location, system });

    const script = `const { Conversation, loadEngine } = require("kvchat"); (async () => {
    const client = new (require("@aws-sdk/client-s3").S3Client)(${JSON.stringify(s3Settings)});
    const pool = new (require("pg").Pool)({ connectionString: "${postgres}", allowExitOnIdle: true });
    const store = require("kvchat/postgres").postgresStore(pool, { tablePrefix: "${tablePrefix}" });
    const blobs = require("kvchat/s3").s3Cache(client, { bucket: "${bucket}" });
    const engine = await loadEngine(${JSON.stringify(await randomModel({ wholeWords: true }))}, { threads: 1, cache: { blobs } });
    for await (const text of require("node:readline").createInterface({ input: process.stdin })) {
      const { usage } = await (await Conversation.open(engine, { store, id: "c1", owner: "u" })).send(text, { maxTokens: 6 });
      await engine.idle();
      console.log(JSON.stringify({ usage }));
    } })()`;
    const servers = [0, 1].map(() =>
      spawn(process.execPath, ["-e", script], { cwd: root, stdio: ["pipe", "pipe", "ignore"] }),
    );
    onTestFinished(() => servers.forEach((server) => void server.kill()));
    const outputs = servers.map(({ stdout }) => createInterface({ input: stdout }));
    let previous = { usage: { promptTokens: 0, generatedTokens: 0 } };
    for (let turn = 0; turn < 6; turn++) {
      servers[turn % 2].stdin.write(`${words(20, turn)}\n`);
      const reply = JSON.parse((await once(outputs[turn % 2], "line"))[0]);
      expect(reply.usage.cachedTokens).toBeGreaterThan(length(previous));
      previous = reply;
    }
    expect(await blobs.list(undefined, undefined)).not.toEqual([]);
    await Conversation.delete(engine, location);
    expect(await blobs.list(undefined, undefined)).toEqual([]);
  },
);

test("neither idle work nor a late turn brings back a deleted conversation's segments", async () => {
  const dir = temporaryFolder();
  const engine = await tinyEngine({ cache: { dir } });
  const location = { store: memoryStore(), id: "c1" };
  const chat = await Conversation.create(engine, location);
  await chat.append({ role: "system", content: words(200, 2) });
  await chat.send(words(200, 1), short);
  await Conversation.delete(engine, location);
  await engine.idle();
  expect(bytesIn(dir)).toBeLessThan(20 * 600);
  await expect(chat.send("more", short)).rejects.toMatchObject({ code: "NOT_FOUND" });
  await engine.idle();
  expect(bytesIn(dir)).toBeLessThan(20 * 600);
});
