import { readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test, vi } from "vitest";
import { Conversation, loadEngine, memoryStore } from "../../src";
import { readAhead } from "../../src/kv/read-ahead";
import { Context } from "../../src/llama";
import {
  expectColdEqual,
  failsWith,
  MEMORY_KINDS,
  openEngine,
  short,
  temporaryFolder,
  tinyContext,
  tinyEngine,
  watchDecodes,
} from "../support/engines";
import { words } from "../support/random";
import { randomModel } from "../support/random-model";
import { readSnapshot } from "../support/snapshots";

/** Quick to run, and with a real model's 131 KB of state for each token. */
const heavy = { shape: { width: 64, layers: 8, heads: 32, kvHeads: 32, headSize: 128, feedForward: 64 } };
const CELL_BYTES = 2 ** 17;

function withMemory(bytes) {
  const limit = vi.spyOn(process, "constrainedMemory").mockImplementation(() => process.memoryUsage.rss() + bytes);
  onTestFinished(() => limit.mockRestore());
}

async function sizes(options = {}, model = heavy) {
  await using engine = await loadEngine(await randomModel(model), { threads: 1, ...options });
  return [engine.contextSize, engine.poolSize];
}

test("the default window is the model's own, and the pool has one for each of parallel, given or not", async () => {
  expect(await sizes({}, {})).toEqual([32_768, 4 * 32_768]);
  expect(await sizes({ parallel: 4 }, {})).toEqual([32_768, 4 * 32_768]);
  expect(await sizes({ parallel: 2, contextSize: 1000 }, {})).toEqual([1000, 2000]);
  expect(await sizes({ poolSize: 5000 }, {})).toEqual([5000, 5000]);
});

test.each([
  [3e9, 8192, 11_000],
  [0.8e9, 2048, 2700],
])("with %i bytes to spare, the window is %i, and what cannot fit is refused", async (bytes, window, pool) => {
  withMemory(bytes);
  const [contextSize, poolSize] = await sizes();
  expect([contextSize, poolSize]).toEqual([window, expect.closeTo(pool, -3)]);
  expect((await sizes({ kvType: "q8_0" }))[0]).toBe(2 * window);
  for (const options of [{ contextSize: 32_768 }, { poolSize: 32_768 }])
    await expect(sizes(options)).rejects.toEqual(failsWith("OUT_OF_MEMORY", /32768 tokens takes 4\.3 GB.*Lower/));
});

test("a second engine leaves the first the memory that its pool may grow into", async () => {
  withMemory(5e9);
  const first = await openEngine(await randomModel(heavy), { threads: 1 });
  expect([first.contextSize, (await sizes())[0]]).toEqual([16_384, 8192]);
});

test("cells take memory as they are used, and give it back without harm to the rest", async () => {
  const before = process.memoryUsage.rss();
  const { context } = await tinyContext({ size: 32_768 }, heavy);
  const cellsResident = () => (process.memoryUsage.rss() - before) / CELL_BYTES;
  const tokens = Int32Array.from({ length: 300 }, (_, index) => index + 5);
  expect(cellsResident()).toBeLessThan(1000);
  for (const sequence of [0, 1, 2]) await context.decode([{ sequence, tokens }]);
  const [kept, full] = [await context.save(1), cellsResident()];
  for (const sequence of [0, 2]) context.remove(sequence);
  await context.trim();
  expect(full - cellsResident()).toBeGreaterThan(500);
  expect(Buffer.compare(await context.save(1), kept)).toBe(0);
});

test.each(MEMORY_KINDS)("trimming the pool of %s memory (%s) changes no logit", async (_kind, architecture) => {
  const engine = await tinyEngine({ contextSize: 2048 }, { architecture });
  const store = memoryStore();
  const chats = [];
  for (const seed of [1, 2, 3]) {
    chats.push(await Conversation.create(engine, { store, system: words(700, seed) }));
    await chats.at(-1).send("one", short);
  }
  await engine.idle();
  const trim = vi.spyOn(Context.prototype, "trim");
  vi.useFakeTimers({ toFake: ["setTimeout"], shouldAdvanceTime: true });
  onTestFinished(() => {
    vi.useRealTimers();
    trim.mockRestore();
  });
  await Conversation.delete(engine, { store, id: chats[1].id });
  await vi.advanceTimersByTimeAsync(2100);
  await engine.idle();
  expect(trim).toHaveBeenCalledTimes(["qwen4exp"].includes(architecture) ? 0 : 1);
  const watch = watchDecodes();
  for (const chat of [chats[0], chats[2]])
    expect((await chat.send("two", short)).usage.cachedTokens).toBeGreaterThan(700);
  await expectColdEqual(engine.model, watch.draws.slice(-8));
});

test("saved state moves in bounded pieces, and is not held twice", async () => {
  const dir = temporaryFolder();
  const [path, location] = [join(dir, "chat.kvchat"), { store: memoryStore(), id: "c" }];
  const open = () => tinyEngine({ cache: { dir: join(dir, "kv") } }, heavy);
  const first = await open();
  const chat = await Conversation.create(first, { ...location, system: words(500, 0) });
  await chat.send("one", short);
  await chat.save(path);
  await first.idle();
  expect(first.stats().bytes.memory).toBe(0);
  const { kv } = await readSnapshot(path);
  expect(Math.max(...kv.segments.map(({ tokens }) => tokens.length))).toBe(128);
  for (const resume of [
    (engine) => Conversation.restore(engine, path),
    (engine) => Conversation.open(engine, location),
  ]) {
    const engine = await open();
    const watch = watchDecodes();
    expect((await (await resume(engine)).send("two", short)).usage.cachedTokens).toBeGreaterThan(510);
    expect(engine.stats().bytes.memory).toBe(0);
    await expectColdEqual(engine.model, watch.draws.slice(0, 1));
  }
});

test.each(MEMORY_KINDS)(
  "the cells of %s memory (%s) stay out of the RAM tier while they are live",
  async (_kind, architecture) => {
    const engine = await tinyEngine({ contextSize: 4096, cache: { dir: temporaryFolder() } }, { architecture });
    const saves = vi.spyOn(Context.prototype, "saveLayers");
    onTestFinished(() => saves.mockRestore());
    await new Conversation(engine, { system: words(2000, 0) }).send("one", short);
    await engine.idle();
    const checkpoints = saves.mock.settledResults
      .filter((_, index) => saves.mock.calls[index][1] !== "unwindowed")
      .reduce((sum, { value }) => sum + value.length, 0);
    expect(engine.stats().bytes.memory).toBeLessThan(checkpoints + 20_000);
  },
);

async function savedChat(architecture = "llama") {
  const path = join(temporaryFolder(), "chat.kvchat");
  const chat = new Conversation(await tinyEngine({ contextSize: 4096 }, { architecture }), { system: words(3000, 0) });
  await chat.send("one", short);
  await chat.save(path);
  return path;
}

test("no token is drawn from a damaged piece, and those before it serve", async () => {
  const path = await savedChat();
  const bytes = readFileSync(path);
  bytes[Math.floor(bytes.length / 2)] ^= 1;
  writeFileSync(path, bytes);
  const engine = await tinyEngine({ contextSize: 4096 });
  const chat = await Conversation.restore(engine, path);
  const watch = watchDecodes();
  expect([chat.coldReason, (await chat.send("two", short)).usage.cachedTokens]).toEqual([
    expect.stringMatching(/checksum/),
    expect.toSatisfy((tokens) => tokens > 1000 && tokens < 1600),
  ]);
  await expectColdEqual(engine.model, watch.draws.slice(0, 1));
});

test.each(["llama", "gemma3", "qwen35"])(
  "on %s, restores that meet streams and each other stay warm and exact",
  async (architecture) => {
    const path = await savedChat(architecture);
    for (const parallel of [1, 2]) {
      const engine = await tinyEngine({ contextSize: 4096, parallel }, { architecture });
      const streaming = new Conversation(engine).send("go", { ...short, maxTokens: 4000 });
      await streaming[Symbol.asyncIterator]().next();
      const watch = watchDecodes();
      const chats = await Promise.all([1, 2, 3].map(() => Conversation.restore(engine, path)));
      expect(watch.batches.length).toBeGreaterThan(0);
      streaming.abort();
      expect((await streaming).stopReason).toBe("aborted");
      for (const chat of chats) expect((await chat.send("two", short)).usage.cachedTokens).toBeGreaterThan(3000);
      await expectColdEqual(engine.model, watch.draws.slice(-1));
    }
  },
);

test.each([
  [1e9, undefined],
  [0, "The snapshot holds no KV state"],
])(
  "a chat that is evicted while it is saved, with a RAM tier of %i bytes, is saved all the same",
  async (memoryBytes, reason) => {
    const engine = await tinyEngine({ contextSize: 4096, parallel: 1, cache: { memoryBytes } });
    const chat = new Conversation(engine, { system: words(20, 0) });
    await chat.send(words(100, 1), short);
    await new Conversation(engine).send("other", short);
    await chat.send(words(900, 2), short);
    await engine.idle();
    const { export: exportKv } = engine.snapshots;
    engine.snapshots.export = async (request) => {
      const kv = await exportKv(request);
      await new Conversation(engine).send("other", short);
      return kv;
    };
    const path = join(temporaryFolder(), "chat.kvchat");
    await chat.save(path);
    const loader = await tinyEngine({ contextSize: 4096 });
    const restored = await Conversation.restore(loader, path);
    const watch = watchDecodes();
    const { usage } = await restored.send("two", short);
    expect([restored.coldReason, usage.cachedTokens > 1000]).toEqual([reason, reason === undefined]);
    await expectColdEqual(loader.model, watch.draws.slice(0, 1));
  },
);

test("a sliding-window model's segments leave out the layers that its checkpoints have", async () => {
  const [dense, sliding] = [await savedChat("llama"), await savedChat("gemma3")];
  expect(statSync(sliding).size).toBeLessThan(0.6 * statSync(dense).size);
});

test("reading ahead keeps the order, a few pieces and their bytes", async () => {
  const buffers = new Set();
  const pieces = Array.from({ length: 40 }, (_, index) => ({
    bytes: 2 ** 22,
    async read(allocate) {
      const bytes = allocate(2 ** 22).fill(index);
      buffers.add(bytes.buffer);
      await new Promise((resolve) => setTimeout(resolve, (index * 7) % 3));
      return bytes;
    },
  }));
  const seen = [];
  for await (const bytes of readAhead(pieces)) seen.push([bytes[0], bytes.at(-1)]);
  expect(seen).toEqual(pieces.map((_, index) => [index, index]));
  expect(buffers.size).toBeLessThanOrEqual(4);
});
