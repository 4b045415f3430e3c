import { expect, onTestFinished, test, vi } from "vitest";
import { Conversation } from "../../src";
import { bestLength, Speculator } from "../../src/scheduler/speculator";
import { expectColdEqual, failsWith, short, tinyEngine, watchDecodes } from "../support/engines";
import { words } from "../support/random";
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

/** On a model this small, the measured costs are noise. */
function ignoreTiming() {
  const timing = vi.spyOn(Speculator.prototype, "time").mockReturnValue();
  onTestFinished(() => timing.mockRestore());
}

test.each(["llama", "gemma3"])(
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

test("another conversation's text is never a guess, and recurrent models guess nothing", async () => {
  const watch = watchDecodes();
  const engine = await tinyEngine({ speculation: true });
  const fresh = { ...short, maxTokens: 100, presencePenalty: 50, penaltyWindow: 200 };
  await new Conversation(engine, { owner: "a" }).send("go", fresh);
  watch.batches = [];
  await new Conversation(engine, { owner: "b" }).send("go", fresh);
  await new Conversation(await tinyEngine({ speculation: true }, { architecture: "lfm2" })).send("go", repetitive);
  expect(watch.batches.slice(-140).flat()).toEqual(Array(140).fill(1));
  expect(guessesIn({ batches: watch.batches.slice(0, 100) })).toBe(0);
});

test("guessing backs off when guesses are wrong or cost too much", async () => {
  expect([0.1, 0.5, 0.95].map((chance) => bestLength(chance, 0.2, 15))).toEqual([0, 1, 10]);
  const lengthAfter = async (teach) => {
    const speculator = new Speculator({ guess: () => ({ tokens: new Int32Array(15), prior: 0.8 }) });
    const job = { contents: { tokens: new Int32Array(99) }, length: 1 };
    speculator.time(0, 10);
    for (let step = 0; step < 20; step++) teach(speculator, job, await speculator.guess({ job }, 1));
    return speculator.guess({ job }, 1);
  };
  expect(await lengthAfter((speculator, job, guessed) => speculator.learn(job, guessed, guessed, 0))).toBe(15);
  expect(await lengthAfter((speculator, job, guessed) => speculator.learn(job, guessed, 0, 1))).toBe(0);
  expect(await lengthAfter((speculator, _job, guessed) => speculator.time(guessed, 10 * (1 + guessed)))).toBe(0);
});

test("a draft model's guesses change nothing but the number of steps", async () => {
  const options = { ...short, temperature: 0, maxTokens: 60, repeatPenalty: 1.01 };
  const reply = async (speculation) => {
    const chat = new Conversation(await tinyEngine({ speculation }));
    for (const seed of [1, 2]) await chat.send(words(200, seed), options);
    return chat.messages.map(({ content }) => content);
  };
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
