import fc from "fast-check";
import { describe, expect, test, vi } from "vitest";
import { Conversation, recall, summarize, truncateHead } from "../../../src";
import { scriptedEngine } from "../../../src/testing";
import {
  coldEvaluator,
  expectColdEqual,
  failsWith,
  MEMORY_KINDS,
  maxDifference,
  short,
  TOLERANCE,
  tinyEngine,
  watchDecodes,
} from "../../support/engines";
import { words } from "../../support/random";

const system = words(30, 0);
const exchanges = (count, size = 20) =>
  Array.from({ length: 2 * count }, (_, index) => ({
    role: index % 2 ? "assistant" : "user",
    content: `${words(size, index)} #${index}`,
  }));

async function setUp(window, options = {}, model = {}) {
  const engine = await tinyEngine({ contextSize: 512, ...options }, model);
  const generate = vi.spyOn(engine, "generate");
  const seen = () => generate.mock.lastCall[0].messages;
  return { engine, generate, seen, chat: new Conversation(engine, { system, window }) };
}

describe("truncateHead", () => {
  test.each(MEMORY_KINDS)(
    "on a full %s window (%s), turns stay warm and exact after idle work",
    async (_kind, architecture) => {
      const { engine, chat } = await setUp(undefined, {}, { architecture });
      const watch = watchDecodes();
      const left = [];
      for (let turn = 0; turn < 35; turn++) {
        const { usage, window } = await chat.send(words(20, turn), short);
        if (turn > 0) expect(usage.evaluatedTokens).toBeLessThan(36);
        expect(window.tokens).toBeLessThanOrEqual(512);
        left.push(...window.left);
        await engine.idle();
      }
      expect(chat.messages).toHaveLength(70);
      expect(left.length).toBeGreaterThan(40);
      expect(left).toEqual(chat.messages.slice(0, left.length));
      await expectColdEqual(
        engine.model,
        watch.draws.filter((_, index) => index % 6 === 0),
      );
    },
  );

  test("without pauses, it drops in chunks and keeps about two thirds", async () => {
    const { chat } = await setUp();
    await chat.append(exchanges(20));
    const replies = [];
    for (let turn = 0; turn < 20; turn++) replies.push(await chat.send(words(20, turn), short));
    const rebuilt = replies.filter(({ usage }) => usage.evaluatedTokens > 50);
    expect(rebuilt.length).toBeLessThanOrEqual(6);
    for (const { usage } of rebuilt) expect(usage.promptTokens / 512).toSatisfy((share) => share > 0.6 && share < 0.75);
  });

  test("for any budget, pinned turns stay, whole turns leave and the prompt fits", async () => {
    const { engine, seen } = await setUp(undefined, { contextSize: 1024 });
    const turn = fc.record({
      size: fc.integer({ min: 1, max: 60 }),
      replies: fc.nat(2),
      pinned: fc.nat(15).map((n) => n === 7),
    });
    const limits = fc.record(
      {
        maxTokens: fc.integer({ min: 1, max: 1100 }),
        maxMessages: fc.integer({ min: 1, max: 60 }),
        keep: fc.nat(10).map((n) => n / 10),
      },
      { requiredKeys: [] },
    );
    const holds = async (turns, options) => {
      const chat = new Conversation(engine, { system, window: truncateHead(options) });
      const groups = [];
      for (const { size, replies, pinned } of turns) {
        const answers = Array.from({ length: replies }, () => ({ role: "assistant", content: words(size, 2) }));
        groups.push(await chat.append([{ role: "user", content: words(size, 1), pinned }, ...answers]));
      }
      const { usage, window } = await chat.send("question", { ...short, maxTokens: 1 });
      const stays = groups.map((group) => seen().includes(group[0]));
      expect(seen().slice(0, -1)).toEqual(groups.filter((_, index) => stays[index]).flat());
      expect(window.left).toEqual(groups.filter((_, index) => !stays[index]).flat());
      const free = stays.filter((_, index) => !turns[index].pinned);
      expect(free).toEqual(free.toSorted());
      expect(turns.every(({ pinned }, index) => !pinned || stays[index])).toBe(true);
      if (!free.includes(true)) return;
      expect(usage.promptTokens).toBeLessThanOrEqual(options.maxTokens ?? 1023);
      expect(groups.filter((_, index) => stays[index] && !turns[index].pinned).flat().length).toBeLessThan(
        options.maxMessages ?? Infinity,
      );
    };
    await fc.assert(fc.asyncProperty(fc.array(turn, { maxLength: 20, size: "max" }), limits, holds), {
      seed: 5,
      numRuns: 150,
    });
  });

  test("old turns leave by age", async () => {
    const { chat, seen } = await setUp(truncateHead({ maxAgeMs: 60_000 }));
    const clock = vi.spyOn(Date, "now").mockReturnValue(Date.now() - 61_000);
    await chat.append(exchanges(2));
    clock.mockRestore();
    const recent = await chat.append(exchanges(1));
    expect((await chat.send("now", short)).window.left).toHaveLength(4);
    expect(seen().slice(0, -1)).toEqual(recent);
  });

  test("what cannot fit is CONTEXT_OVERFLOW with both sizes, and nothing is cut or kept", async () => {
    const { engine, chat } = await setUp();
    await chat.send("hello", short);
    await expect(chat.send(words(600, 1))).rejects.toEqual(
      failsWith("CONTEXT_OVERFLOW", /This turn.* [67]\d\d tokens.* 512/),
    );
    expect(chat.messages).toHaveLength(2);
    const wordy = new Conversation(engine, { system: words(600, 1) });
    await expect(wordy.send("hi")).rejects.toEqual(
      failsWith("CONTEXT_OVERFLOW", /system prompt takes [67]\d\d tokens.* 512/),
    );
  });

  test("a reply goes on past the end of the window, until it alone fills it", async () => {
    const { engine, chat } = await setUp();
    const watch = watchDecodes();
    await chat.append(exchanges(5));
    const long = await chat.send("go", { ...short, maxTokens: 300 });
    expect(long).toMatchObject({
      stopReason: "maxTokens",
      usage: { generatedTokens: 300, promptTokens: expect.toSatisfy((n) => n > 300) },
    });
    expect(long.window.left.length).toBeGreaterThan(0);
    expect([...watch.draws.at(-1).tokens.slice(-299)]).toEqual(long.message.tokenIds.slice(0, -1));
    await expectColdEqual(engine.model, watch.draws.slice(-1));
    const endless = await chat.send("go", { ...short, maxTokens: undefined });
    expect(endless).toMatchObject({ stopReason: "contextFull", window: { tokens: 512 } });
    expect((await chat.send("and then", short)).stopReason).toBe("maxTokens");
  });

  test("a turn reads no more of a long history than of a short one", async () => {
    const reads = async (count) => {
      const inner = truncateHead();
      const at = vi.fn();
      const select = (view) =>
        inner.select({ ...view, history: { ...view.history, at: at.mockImplementation(view.history.at) } });
      const { chat } = await setUp({ select });
      await chat.append(exchanges(count));
      await chat.send("first", short);
      at.mockClear();
      await chat.send("second", short);
      return at.mock.calls.length;
    };
    expect(await reads(2500)).toBeLessThanOrEqual((await reads(50)) + 2);
  });

  test("a user's own policy gets the same guarantees", async () => {
    const { chat, seen } = await setUp({ select: ({ history }) => ({ start: history.length - 4 }) });
    const added = await chat.append(exchanges(5).with(1, { role: "assistant", content: "rule", pinned: true }));
    await chat.send("now", short);
    expect(seen().slice(0, -1)).toEqual([added[0], added[1], added[8], added[9]]);
  });
});

describe("kv: shift", () => {
  test("moves the window instead of evaluating it, and disturbs no one who shares its cells", async () => {
    // With one layer, keys depend on nothing before them, so a correct shift is exact.
    const { engine, chat } = await setUp(truncateHead({ kv: "shift" }), { poolSize: 2048 }, { shape: { layers: 1 } });
    const watch = watchDecodes();
    await chat.append(exchanges(6));
    await chat.send("start", short);
    const [fork, exact] = [chat.fork(), new Conversation(engine, { system })];
    await Promise.all([fork.send("aside", short), exact.send("other", short)]);
    const replies = [];
    for (let turn = 0; turn < 15; turn++) replies.push(await chat.send(words(20, turn), short));
    expect(replies.filter(({ window }) => window.left.length > 0).length).toBeGreaterThan(2);
    for (const { usage } of replies) expect(usage.evaluatedTokens).toBeLessThan(50);
    await Promise.all([fork.send("more", short), exact.send("more", short)]);
    await expectColdEqual(engine.model, watch.draws);
  });

  test("its approximate cells never serve an exact conversation", async () => {
    const { engine, chat } = await setUp(truncateHead({ kv: "shift" }));
    const watch = watchDecodes();
    for (let turn = 0; turn < 15; turn++) await chat.send(words(20, turn), short);
    const { tokens, logits } = watch.draws.at(-1);
    expect(maxDifference(logits, await (await coldEvaluator(engine.model))(tokens))).toBeGreaterThan(TOLERANCE);
    await Conversation.fromJSON(engine, chat.toJSON()).send("exact", short);
    await expectColdEqual(engine.model, watch.draws.slice(-6));
  });

  test("is exact where the model cannot shift", async () => {
    const { engine, chat } = await setUp(truncateHead({ kv: "shift" }), {}, { architecture: "qwen35" });
    const watch = watchDecodes();
    for (let turn = 0; turn < 15; turn++) await chat.send(words(20, turn), short);
    await expectColdEqual(engine.model, watch.draws.slice(-30));
  });
});

describe("summarize", () => {
  test("the engine writes it in idle time from the cached prefix, and it survives a restart", async () => {
    const window = summarize({ maxTokens: 20, instruction: "sum up" });
    const { engine, chat, generate, seen } = await setUp(window);
    const summaries = () =>
      generate.mock.calls.flatMap(([{ messages }], index) => (messages.at(-1).content === "sum up" ? [index] : []));
    for (let turn = 0; turn < 25; turn++) {
      const { usage } = await chat.send(words(20, turn), short);
      if (turn > 0) expect(usage.evaluatedTokens).toBeLessThan(36);
      await engine.idle();
    }
    const written = await Promise.all(summaries().map((index) => generate.mock.results[index].value));
    expect(written.length).toBeGreaterThan(1);
    for (const { usage } of written) expect(usage.evaluatedTokens).toBeLessThan(16);

    await Conversation.fromJSON(engine, JSON.stringify(chat), { window }).send("hi", short);
    expect(summaries()).toHaveLength(written.length);
    expect(seen()[1]).toEqual({ role: "assistant", content: written.at(-1).text.trim() });
    expect(generate.mock.lastCall[0].system).toBe(system);
  });

  test("a summariser that throws costs only the summary, and the next one catches up", async () => {
    const write = vi.fn().mockRejectedValueOnce(new Error("down")).mockResolvedValue("the gist");
    const { chat, seen } = await setUp(summarize({ write }));
    const added = await chat.append(exchanges(12));
    await chat.send("one", short);
    expect(chat.messages.slice(0, 24)).toEqual(added);
    expect(added).toContain(seen()[0]);
    while (write.mock.calls.length < 3) await chat.send(words(30, 1), short);
    expect(write.mock.calls[1][0]).toMatchObject({ summary: undefined, messages: expect.arrayContaining([added[0]]) });
    expect(write.mock.calls[2][0]).toMatchObject({
      summary: "the gist",
      messages: expect.not.arrayContaining([added[0]]),
    });
    expect(seen()[1].content).toBe("the gist");
  });

  test("a turn that leaves no room for the summary does not lose it", async () => {
    const gist = words(30, 7);
    const write = vi.fn().mockResolvedValue(gist);
    const engine = scriptedEngine(Array(3).fill("ok"), { contextSize: 300 });
    const chat = new Conversation(engine, { window: summarize({ write }) });
    await chat.append(exchanges(12));
    for (const text of ["one", words(260, 1), "two"]) await chat.send(text);
    const sawGist = engine.requests.map(({ messages }) => messages.some(({ content }) => content === gist));
    expect(sawGist).toEqual([true, false, true]);
    expect(write.mock.calls.slice(1).map(([{ summary }]) => summary)).not.toContain(undefined);
  });

  test("a history of many windows is summarised piece by piece", async () => {
    const { chat, generate } = await setUp(summarize({ maxTokens: 8 }));
    const added = await chat.append(exchanges(30));
    await chat.send("hi", short);
    const read = generate.mock.calls.flatMap(([{ messages }]) => messages.filter((message) => added.includes(message)));
    expect(read).toEqual(added);
  });
});

describe("recall", () => {
  const planted = [
    { role: "user", content: "The zebra is called Quux. 我的护照在抽屉里" },
    { role: "assistant", content: "Noted." },
  ];
  const embed = (texts) => texts.map((text) => [Number(/zebra|striped/.test(text)), 0]);

  test("a conversation that is opened again does not embed its history again", async () => {
    const counted = vi.fn(embed);
    const window = recall({ embed: counted });
    const engine = scriptedEngine(["ok", "ok"], { contextSize: 300 });
    const chat = new Conversation(engine, { window });
    await chat.append(exchanges(40));
    await chat.send("one");
    await engine.idle();
    counted.mockClear();
    await Conversation.fromJSON(engine, chat.toJSON(), { window }).send("two");
    expect(counted.mock.calls.flat(2)).toEqual(["two"]);
  });

  test.each([
    ["words", {}, "What is the ZEBRA called?"],
    ["words without spaces", {}, "护照在哪"],
    ["vectors", { embed }, "the striped one"],
  ])("finds an old turn by %s and puts it after the cached prefix, roles intact", async (_name, options, question) => {
    const { engine, chat, seen } = await setUp(recall({ ...options, maxTokens: 90 }));
    const added = await chat.append([...planted, ...exchanges(30)]);
    await chat.send("hello", short);
    await engine.idle();
    const { window, usage } = await chat.send(question, short);
    expect(window.recalled).toEqual(added.slice(0, 2));
    expect(seen().slice(-3, -1)).toEqual(added.slice(0, 2));
    expect(usage.evaluatedTokens).toBeLessThan(100);
    await engine.idle();
    const next = await chat.send("xyzzy", short);
    expect(seen()).not.toContain(added[0]);
    expect(next.usage.evaluatedTokens).toBeLessThan(100);
  });

  test("does not bring back another branch's turns", async () => {
    const { chat } = await setUp(recall({ maxTokens: 90 }));
    await chat.append([...planted, ...exchanges(30)]);
    expect((await chat.send("zebra", short)).window.recalled).toHaveLength(2);
    await chat.checkout(null);
    await chat.append(exchanges(30));
    expect((await chat.send("zebra", short)).window.recalled).toEqual([]);
  });
});
