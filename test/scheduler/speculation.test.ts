import { join } from "node:path";
import { expect, onTestFinished, test, vi } from "vitest";
import { Conversation } from "../../src";
import { Context } from "../../src/llama";
import { Speculator } from "../../src/scheduler/speculator";
import {
  coldEvaluator,
  expectColdEqual,
  failsWith,
  ignoreTiming,
  maxDifference,
  short,
  TOLERANCE,
  temporaryFolder,
  tinyContext,
  tinyEngine,
  watchDecodes,
} from "../support/engines";
import { seeded, words } from "../support/random";
import { randomModel } from "../support/random-model";

/** Fourteen likely tokens, each barred for twelve steps after use: a sampled reply goes round, but not always alike. */
const logitBias = Object.fromEntries(Array.from({ length: 14 }, (_, rank) => [500 + rank, 90 - 5 * rank]));
const repetitive = {
  ...short,
  maxTokens: 150,
  minP: 0,
  topP: 1,
  temperature: 2,
  logitBias,
  presencePenalty: 100,
  penaltyWindow: 12,
};
const guessesIn = ({ batches }) =>
  batches
    .slice(2)
    .flat()
    .filter((tokens) => tokens > 1).length;

test.each(["llama", "gemma3", "lfm2", "qwen35", "qwen4exp"])(
  "on %s, the same seeds give the same replies, in fewer steps, and the cache stays exact",
  async (architecture) => {
    ignoreTiming();
    const watch = watchDecodes();
    const talk = async (speculation) => {
      const engine = await tinyEngine({ speculation }, { architecture });
      const chats = [0, 1, 2].map(() => new Conversation(engine));
      Object.assign(watch, { batches: [], draws: [] });
      await chats[0].send("alone", { ...repetitive, temperature: 0 });
      await Promise.all(chats.map((chat, seed) => chat.send(words(5, seed), { ...repetitive, seed })));
      await expectColdEqual(
        engine.model,
        watch.draws.filter((_, index) => index % 9 === 0),
      );
      return {
        texts: chats.map(({ messages }) => messages.map(({ content }) => content)),
        steps: watch.batches.length,
      };
    };
    const [plain, speculative] = [await talk(false), await talk(true)];
    expect(speculative.texts).toEqual(plain.texts);
    expect(speculative.steps).toBeLessThan(plain.steps - 10);
  },
);

test("a reply ends where it should, though guesses run past that", async () => {
  ignoreTiming();
  const engine = await tinyEngine({ speculation: true });
  const watch = watchDecodes();
  const chat = new Conversation(engine);
  const greedy = { ...repetitive, temperature: 0 };
  const { text, message } = await chat.send("go", { ...greedy, maxTokens: 57 });
  expect(message.tokens).toBe(57);
  expect((await chat.regenerate({ ...greedy, stop: text })).usage.generatedTokens).toBe(57);
  await chat.send("go", short);
  await expectColdEqual(engine.model, watch.draws.slice(-6));
});

test("another conversation's text is never a guess, and a model that cannot roll back guesses nothing", async () => {
  const watch = watchDecodes();
  const engine = await tinyEngine({ speculation: true });
  const fresh = { ...short, maxTokens: 100, presencePenalty: 50, penaltyWindow: 200 };
  await new Conversation(engine, { owner: "a" }).send("go", fresh);
  watch.batches = [];
  await new Conversation(engine, { owner: "b" }).send("go", fresh);
  await new Conversation(await tinyEngine({ speculation: true }, { architecture: "mamba" })).send("go", repetitive);
  expect(watch.batches.slice(-140).flat()).toEqual(Array(140).fill(1));
  expect(guessesIn({ batches: watch.batches.slice(0, 100) })).toBe(0);
});

/** Runs streams through steps with made-up times, and gives each one's time for a token, where a plain step takes 1. */
async function timePerToken({ chances, costOfGuess, draftCost = 0 }) {
  const random = seeded(1);
  let drafted = 0;
  const drafter = {
    guess(_running, isWorthMore) {
      const priors = [];
      while (isWorthMore(priors, [0.6], 10 * draftCost)) priors.push(0.6);
      drafted += priors.length;
      return { tokens: new Int32Array(priors.length), priors };
    },
  };
  const speculator = new Speculator(drafter, { maxGuesses: Infinity });
  const streams = chances.map((_, id) => ({
    sequence: { id },
    job: { contents: { tokens: new Int32Array(99) }, length: 1 },
  }));
  const produced = chances.map(() => 0);
  let elapsed = 0;
  for (let step = 0; step < 600; step++) {
    drafted = 0;
    const outcomes = (await speculator.guess(streams)).map((guessed, index) => {
      let confirmed = 0;
      while (confirmed < guessed && random() < chances[index]) confirmed++;
      produced[index] += 1 + confirmed;
      return {
        running: streams[index],
        guessed,
        confirmed,
        sampled: confirmed === guessed && random() < chances[index] ? 0 : 1,
      };
    });
    const cost = 1 + costOfGuess * outcomes.reduce((sum, { guessed }) => sum + guessed, 0);
    speculator.learn(outcomes, 10 * draftCost * drafted, 10 * cost);
    elapsed += cost + draftCost * drafted;
  }
  return produced.map((tokens) => elapsed / tokens);
}

test("guessing pays where it can, and costs no stream more than 3%", async () => {
  expect((await timePerToken({ chances: [0.95], costOfGuess: 0.05 }))[0]).toBeLessThan(0.25);
  expect((await timePerToken({ chances: [0.65], costOfGuess: 0.03, draftCost: 0.15 }))[0]).toBeLessThan(0.75);
  for (const chances of [[0], [0.2], [0.5], [0.9, 0], [1, 0.3, 0.3, 0]])
    for (const costOfGuess of [0.03, 0.3, 1])
      for (const draftCost of [0, 0.15, 0.8])
        expect(Math.max(...(await timePerToken({ chances, costOfGuess, draftCost })))).toBeLessThan(1.03);
});

test.each(["lfm2", "qwen35"])("on %s, what goes on from a rolled-back state is exact", async (architecture) => {
  ignoreTiming();
  const dir = temporaryFolder();
  const engine = await tinyEngine({ speculation: true, parallel: 3, cache: { dir } }, { architecture });
  const watch = watchDecodes();
  const chat = new Conversation(engine);
  const reply = chat.send("go", repetitive);
  // So the reply ends with a rollback that no step has applied yet.
  watch.onBatch = ([{ guessed }]) => guessed > 1 && reply.abort();
  expect((await reply).stopReason).toBe("aborted");
  await chat.save(join(dir, "chat.kvchat"));
  const restored = await Conversation.restore(await tinyEngine({}, { architecture }), join(dir, "chat.kvchat"));
  watch.draws = [];
  const turns = [chat.fork(), chat.fork(), chat, restored].map((each, seed) => each.send(words(3, seed), short));
  for (const { usage } of await Promise.all(turns)) expect(usage.cachedTokens).toBeGreaterThan(20);
  await expectColdEqual(engine.model, watch.draws);
});

test("a fork of a sequence with a pending rollback has the state from before the wrong guesses", async () => {
  const { model, context } = await tinyContext({ rollback: 3, sequences: 4 }, { architecture: "qwen35" });
  await context.decode([{ sequence: 1, tokens: Int32Array.of(5, 6, 7, 8, 9) }]);
  await context.decode([{ sequence: 1, tokens: Int32Array.of(10, 11, 12, 13) }]);
  expect(context.remove(1, 7)).toBe(true);
  for (const fork of [0, 2, 3]) context.copy(1, fork);
  const expected = await (await coldEvaluator(model))(Int32Array.of(5, 6, 7, 8, 9, 10, 11, 20));
  for (const sequences of [[0, 3], [2], [1]]) {
    await context.decode(sequences.map((sequence) => ({ sequence, tokens: Int32Array.of(20), outputs: 1 })));
    expect(maxDifference(context.logits(), expected)).toBeLessThan(TOLERANCE);
  }
});

test("if wrong guesses cannot be removed, the reply is evaluated again", async () => {
  ignoreTiming();
  const reply = async () => {
    const engine = await tinyEngine({ speculation: true }, { architecture: "qwen35" });
    return new Conversation(engine).send("go", repetitive);
  };
  const expected = await reply();
  const { remove } = Context.prototype;
  const refusing = vi.spyOn(Context.prototype, "remove").mockImplementation(function (sequence, from = 0) {
    return from > 0 && from < this.length(sequence) ? false : remove.call(this, sequence, from);
  });
  onTestFinished(() => refusing.mockRestore());
  const { text, usage } = await reply();
  expect(text).toBe(expected.text);
  expect(usage.evaluatedTokens).toBeGreaterThan(expected.usage.evaluatedTokens);
});

test("a draft model shares the luck of a sampled reply, and reads only the end of a long prompt", async () => {
  ignoreTiming();
  const engine = await tinyEngine({ speculation: { draftModel: await randomModel() } });
  const watch = watchDecodes();
  const { usage } = await new Conversation(engine).send("go", { maxTokens: 100, temperature: 1, seed: 3 });
  const checks = [];
  watch.onBatch = ([{ guessed, tokens }]) => checks.push({ isDraft: guessed === undefined, tokens: tokens.length });
  await new Conversation(engine).send("go", { maxTokens: 100, temperature: 1, seed: 4 });
  // The draft is the model itself, whose likeliest token is seldom the one drawn.
  expect([usage.generatedTokens, checks.filter(({ isDraft }) => !isDraft).length < 25]).toEqual([100, true]);
  checks.length = 0;
  await new Conversation(engine).send(words(700, 1), { ...short, maxTokens: 20 });
  expect(Math.max(...checks.filter(({ isDraft }) => isDraft).map(({ tokens }) => tokens))).toBe(193);
});

test("a draft model's guesses change nothing but the number of steps", async () => {
  const options = { ...short, temperature: 0, maxTokens: 60, repeatPenalty: 1.01 };
  const reply = async (speculation) => {
    const chat = new Conversation(await tinyEngine({ speculation }));
    for (const seed of [1, 2]) await chat.send(words(200, seed), options);
    return chat.messages.map(({ content }) => content);
  };
  ignoreTiming();
  const expected = await reply(false);
  const watch = watchDecodes();
  let guessed = 0;
  watch.onBatch = (runs) => {
    guessed += runs[0].guessed ?? 0;
  };
  for (const seed of [1, 2]) expect(await reply({ draftModel: await randomModel({ seed }) })).toEqual(expected);
  expect(guessed).toBeGreaterThan(0);
  await expect(reply({ draftModel: await randomModel({ vocabulary: "llama-spm" }) })).rejects.toEqual(
    failsWith("INVALID_MODEL", /vocabulary/),
  );
});
