import { expect, test } from "vitest";
import { Conversation } from "../../src";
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
    const { engine, preempted, draws } = await crowd({}, architecture);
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
