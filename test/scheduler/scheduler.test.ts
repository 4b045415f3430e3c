import { expect, test, vi } from "vitest";
import { Conversation } from "../../src";
import { Context } from "../../src/llama";
import { Pacer, SHARED } from "../../src/scheduler/pacer";
import { expectColdEqual, failsWith, MEMORY_KINDS, short, tinyEngine, watchDecodes } from "../support/engines";
import { words } from "../support/random";

test("active turns share batches, and no user's marker crosses to another", async () => {
  const engine = await tinyEngine();
  const watch = watchDecodes();
  const talk = async (user) => {
    const chat = new Conversation(engine, { system: words(20, 0), owner: `u${user % 3}` });
    for (let turn = 0; turn < 3; turn++) await chat.send(`#${user}# ${words(10, turn)}`, { ...short, maxTokens: 10 });
  };
  await Promise.all(Array.from({ length: 12 }, (_, user) => talk(user)));
  expect(Math.max(...watch.batches.map((runs) => runs.length))).toBe(4);
  for (const { tokens } of watch.draws) expect(new Set(engine.tokenizer.decode(tokens).match(/#\d+#/g)).size).toBe(1);
  await expectColdEqual(engine.model, watch.draws);
});

test("a long prompt is cut into chunks, and a stream gets a token in each", async () => {
  const engine = await tinyEngine({ contextSize: 4096 });
  const watch = watchDecodes();
  const stream = new Conversation(engine).send("go", { ...short, maxTokens: 2000 });
  await stream[Symbol.asyncIterator]().next();
  watch.batches = [];
  await new Conversation(engine).send(words(1800, 1), { ...short, maxTokens: 1 });
  const chunks = watch.batches.filter((runs) => runs.some((tokens) => tokens > 1));
  expect(chunks.length).toBeGreaterThan(3);
  for (const runs of chunks) expect(runs).toContain(1);
  stream.abort();
});

test("chunks follow the measured speed, and short prefills go first", () => {
  const pacer = new Pacer();
  pacer.record(100, 50);
  expect(pacer.share([1000], SHARED, 512)).toEqual([96]);
  expect(pacer.share([1000, 10], SHARED, 512)).toEqual([86, 10]);
  expect(pacer.share([110], SHARED, 512)).toEqual([110]);
  expect(pacer.share([110], SHARED, 64)).toEqual([64]);
});

test.each(MEMORY_KINDS)(
  "an abort in a %s prefill (%s) ends it there, and others go on",
  async (_kind, architecture) => {
    const engine = await tinyEngine({ contextSize: 4096 }, { architecture });
    const watch = watchDecodes();
    const chat = new Conversation(engine);
    const reply = chat.send(words(3000, 1), short);
    watch.onBatch = () => watch.batches.length === 1 && reply.abort();
    expect(await reply).toMatchObject({
      text: "",
      stopReason: "aborted",
      usage: { evaluatedTokens: expect.toSatisfy((n) => n < 600) },
    });
    watch.onBatch = () => {};
    expect(chat.messages.map(({ stopReason }) => stopReason)).toEqual([undefined, "aborted"]);
    await Promise.all([new Conversation(engine).send("hello", short), chat.send("again", short)]);
    await expectColdEqual(engine.model, watch.draws);
  },
);

/** Five long replies at once. A stream has a token in every batch, so one that misses some was preempted. */
async function crowd(options, architecture) {
  const engine = await tinyEngine({ contextSize: 512, ...options }, { architecture });
  const watch = watchDecodes();
  const [streaming, preempted] = [new Map(), new Set()];
  watch.onBatch = (runs) => {
    for (const { sampler } of runs.filter((run) => run.sampler)) {
      if (streaming.get(sampler) < watch.batches.length - 1) preempted.add(sampler);
      streaming.set(sampler, watch.batches.length);
    }
  };
  const send = (seed) => new Conversation(engine).send(words(170, seed), { ...short, maxTokens: 250 });
  for (const { usage } of await Promise.all([1, 2, 3, 4, 5].map(send))) expect(usage.generatedTokens).toBe(250);
  return { engine, preempted, draws: watch.draws };
}

// A recurrent memory has no cells to run out of.
test.each(MEMORY_KINDS.filter(([kind]) => kind !== "recurrent"))(
  "a full %s pool (%s) preempts, and the preempted go on exactly",
  async (_kind, architecture) => {
    const { engine, preempted, draws } = await crowd({ poolSize: 512 }, architecture);
    expect(preempted.size).toBeGreaterThan(0);
    const resumed = draws.filter(({ sampler }) => preempted.has(sampler));
    await expectColdEqual(
      engine.model,
      resumed.filter((_, index) => index % 25 === 24),
    );
  },
);

test.each([
  [{ poolSize: 4096 }, "llama"],
  [{}, "mamba"],
])("with room for all (%j, %s), nothing is preempted", async (options, architecture) => {
  expect((await crowd(options, architecture)).preempted.size).toBe(0);
});

test("one owner's flood does not starve another", async () => {
  const engine = await tinyEngine({ parallel: 1 });
  const finished = [];
  const send = (owner, seed) =>
    new Conversation(engine, { owner }).send(words(5, seed), short).then(() => finished.push(owner));
  await Promise.all([...Array.from({ length: 40 }, (_, seed) => send("flood", seed)), send("quiet", 0)]);
  expect(finished.indexOf("quiet")).toBeLessThan(10);
});

test("a turn past the queue's bound is refused and changes nothing", async () => {
  const engine = await tinyEngine({ parallel: 1, maxQueue: 2 });
  const chats = [0, 1, 2, 3].map(() => new Conversation(engine));
  const replies = chats.map((chat) => chat.send("hello", { ...short, maxTokens: 200 }));
  await expect(replies[3]).rejects.toEqual(failsWith("QUEUE_FULL", /maxQueue/));
  await replies[0][Symbol.asyncIterator]().next();
  expect(engine.stats()).toMatchObject({ active: 1, queued: 2 });
  await Promise.all(replies.slice(0, 3));
  expect(chats.map(({ messages }) => messages.length)).toEqual([2, 2, 2, 0]);
});

test("the newest draft wins, and only its changed tail is evaluated", async () => {
  const engine = await tinyEngine();
  const watch = watchDecodes();
  const chat = new Conversation(engine, { system: words(100, 0) });
  await chat.prefill("the water was");
  watch.batches = [];
  await Promise.all([words(300, 1), words(300, 2), "the water was good"].map((draft) => chat.prefill(draft)));
  await chat.prefill("the water");
  expect(watch.batches).toEqual([[1]]);
  expect(chat.messages).toEqual([]);
});

test("thousands of conversations come and go without running out of sequences", async () => {
  const engine = await tinyEngine({ cache: { memoryBytes: 1e6 } });
  for (let batch = 0; batch < 20; batch++) {
    const send = (_, index) => new Conversation(engine, { owner: `${batch} ${index}` }).send("hi", { maxTokens: 1 });
    await Promise.all(Array.from({ length: 100 }, send));
  }
  await engine.idle();
  expect(engine.stats()).toMatchObject({
    active: 0,
    liveSequences: 4,
    bytes: { memory: expect.toSatisfy((n) => n <= 1e6) },
  });
});

test("a callback that throws fails its own turn alone", async () => {
  const engine = await tinyEngine();
  const generate = (onEvent) =>
    engine.generate({ messages: [{ role: "user", content: "hi" }], time: 0 }, { ...short, maxTokens: 20 }, { onEvent });
  const fail = () => {
    throw new Error("closed");
  };
  expect(await Promise.allSettled([generate(fail), generate(() => {})])).toMatchObject([
    { reason: { message: "closed" } },
    { value: { stopReason: "maxTokens" } },
  ]);
});

const firstToken = (reply) => reply[Symbol.asyncIterator]().next();
const lasting = (maxTokens) => ({ ...short, maxTokens });

test.each([undefined, "one", "each"])(
  "a request that fits runs, whatever waits before it (owner: %s)",
  async (owners) => {
    const engine = await tinyEngine({ contextSize: 4096, poolSize: 4096 });
    const chat = (name) => new Conversation(engine, { owner: owners === "each" ? name : owners });
    const watch = watchDecodes();
    const streaming = chat("a").send(words(2200, 1), lasting(1500));
    await firstToken(streaming);
    const large = chat("b").send(words(2200, 2), short);
    await vi.waitFor(() => expect(engine.stats().queued).toBe(1), { interval: 1 });
    const before = watch.batches.length;
    await chat("c").send("hi", short);
    expect([watch.batches.length - before < 50, engine.stats().queued]).toEqual([true, 1]);
    expect((await Promise.all([streaming, large])).map(({ stopReason }) => stopReason)).toEqual([
      "maxTokens",
      "maxTokens",
    ]);
  },
);

test("a large request gets its turn, though small ones never stop coming", async () => {
  const engine = await tinyEngine();
  const watch = watchDecodes();
  let isServed = false;
  const keepAsking = async (user) => {
    for (let turn = 0; !isServed && turn < 100; turn++)
      await new Conversation(engine, { owner: `u${user}` }).send(words(150, turn), lasting(40 + 7 * user));
  };
  const others = Promise.all([0, 1, 2].map(keepAsking));
  await vi.waitFor(() => expect(engine.stats().active).toBe(3), { interval: 1 });
  const before = watch.batches.length;
  await new Conversation(engine, { owner: "large" }).send(words(900, 1), short);
  isServed = true;
  expect(watch.batches.length - before).toBeLessThan(120);
  await others;
  await expectColdEqual(engine.model, watch.draws.slice(-10));
});

test("an owner that holds every sequence gives one up, and its reply goes on exactly", async () => {
  const engine = await tinyEngine({ parallel: 3 });
  const watch = watchDecodes();
  const long = [1, 2, 3].map((seed) => new Conversation(engine, { owner: "a" }).send(words(9, seed), lasting(400)));
  await Promise.all(long.map(firstToken));
  await new Conversation(engine, { owner: "b" }).send("hi", short);
  expect(watch.batches.length).toBeLessThan(100);
  for (const { usage } of await Promise.all(long)) expect(usage.generatedTokens).toBe(400);
  await expectColdEqual(engine.model, watch.draws.slice(-3));
});

test("an owner that fills the queue gives places up to others, until the shares are even", async () => {
  const engine = await tinyEngine({ parallel: 1, maxQueue: 5 });
  const send = (owner) =>
    new Conversation(engine, { owner }).send("hello", lasting(300)).then(
      ({ stopReason }) => stopReason,
      ({ code }) => code,
    );
  const flood = Array.from({ length: 6 }, () => send("flood"));
  await vi.waitFor(() => expect(engine.stats().queued).toBe(5), { interval: 1 });
  const others = Array.from({ length: 4 }, () => send("other"));
  const served = async (turns) => (await Promise.all(turns)).sort().join();
  expect(await served(flood)).toBe("QUEUE_FULL,QUEUE_FULL,QUEUE_FULL,maxTokens,maxTokens,maxTokens");
  expect(await served(others)).toBe("QUEUE_FULL,maxTokens,maxTokens,maxTokens");
});

test("a step that fails takes only its own jobs with it", async () => {
  const engine = await tinyEngine({ parallel: 1 });
  const watch = watchDecodes();
  const replies = [1, 2, 3].map((seed) => new Conversation(engine).send(words(20, seed), lasting(100)));
  const outcomes = Promise.allSettled(replies);
  await vi.waitFor(() => expect(engine.stats().queued).toBe(2), { interval: 1 });
  vi.mocked(Context.prototype.decode).mockRejectedValueOnce(new Error("the device was lost"));
  expect((await outcomes).map(({ reason, value }) => reason?.message ?? value.stopReason).sort()).toEqual([
    "maxTokens",
    "maxTokens",
    "the device was lost",
  ]);
  await expectColdEqual(engine.model, watch.draws.slice(-3));
});

test("a pool that fills pauses the owner with the most jobs, not a small newcomer", async () => {
  const engine = await tinyEngine({ contextSize: 2048 });
  const watch = watchDecodes();
  const hogs = [1, 2, 3].map((seed) => new Conversation(engine, { owner: "a" }).send(words(450, seed), lasting(1400)));
  await Promise.all(hogs.map(firstToken));
  const before = watch.batches.length;
  await new Conversation(engine, { owner: "b" }).send("hi", lasting(400));
  expect(watch.batches.length - before).toBeLessThan(420);
  for (const reply of hogs) reply.abort();
});

test("a large request is not starved by its own owner's small ones", async () => {
  const engine = await tinyEngine({ contextSize: 512 });
  let [isServed, othersServed] = [false, 0];
  const send = (owner, count, seed) => new Conversation(engine, { owner }).send(words(count, seed), lasting(20));
  const keepSending = async (owner, count, first) => {
    for (let seed = first; !isServed && othersServed < 40; seed++) {
      await send(owner, count, seed);
      if (owner === "hog") othersServed++;
    }
  };
  const traffic = Promise.all([
    ...[100, 200, 300, 400].map((seed) => keepSending("hog", 280, seed)),
    keepSending("me", 2, 0),
  ]);
  await vi.waitFor(() => expect(othersServed).toBeGreaterThan(0), { interval: 1 });
  const before = othersServed;
  await send("me", 280, 7);
  isServed = true;
  expect(othersServed - before).toBeLessThan(6);
  await traffic;
});

test("a job whose state the RAM tier cannot keep is not evaluated again for each newcomer", async () => {
  const engine = await tinyEngine({ parallel: 2, cache: { memoryBytes: 0 } });
  const long = [1, 2].map((seed) => new Conversation(engine, { owner: "a" }).send(words(500, seed), lasting(300)));
  await Promise.all(long.map(firstToken));
  for (let count = 0; count < 15; count++) {
    await new Conversation(engine, { owner: "b" }).send("hi", lasting(1));
    await new Promise((resolve) => setTimeout(resolve, 2));
  }
  for (const { usage } of await Promise.all(long))
    expect(usage.evaluatedTokens).toBeLessThanOrEqual(2 * usage.promptTokens);
});
