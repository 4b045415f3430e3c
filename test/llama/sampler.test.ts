import { expect, test } from "vitest";
import { Sampler } from "../../src/llama";
import { failsWith, tinyContext } from "../support/engines";

async function setUp() {
  const { model, context } = await tinyContext();
  const draw = async (sampler) => {
    context.remove(0);
    return (await context.decode([{ sequence: 0, tokens: Int32Array.of(500, 600), sampler }])).sampled[0];
  };
  await draw(new Sampler(model));
  const logits = context.logits();
  const ranked = [...logits.keys()].sort((a, b) => logits[b] - logits[a]);
  const draws = async (options, count) => {
    const sampler = new Sampler(model, { seed: 7, topP: 1, minP: 0, temperature: 1, ...options });
    const tokens = [];
    while (tokens.length < count) tokens.push(await draw(sampler));
    return tokens;
  };
  return { model, logits, ranked, draw, draws };
}

test("top-k draws from the softmax of the k likeliest", async () => {
  const { logits, ranked, draws } = await setUp();
  const tokens = await draws({ topK: 3 }, 2000);
  const weights = ranked.slice(0, 3).map((token) => Math.exp(logits[token]));
  const total = weights.reduce((a, b) => a + b);
  expect(new Set(tokens)).toEqual(new Set(ranked.slice(0, 3)));
  for (const [rank, weight] of weights.entries()) {
    expect(tokens.filter((token) => token === ranked[rank]).length / 2000).toBeCloseTo(weight / total, 1);
  }
});

test("a seed repeats, and top-p and min-p narrow the choice", async () => {
  const { ranked, draws } = await setUp();
  expect(await draws({ topK: 0 }, 20)).toEqual(await draws({ topK: 0 }, 20));
  expect(await draws({ topK: 0, seed: 8 }, 20)).not.toEqual(await draws({ topK: 0 }, 20));
  expect(new Set(await draws({ topP: 0.001 }, 20))).toEqual(new Set([ranked[0]]));
  expect(new Set(await draws({ minP: 1 }, 20))).toEqual(new Set([ranked[0]]));
});

test("a bias reaches tokens far outside the top k, and bans those within it", async () => {
  const { ranked, draws } = await setUp();
  expect(await draws({ temperature: 0, logitBias: { [ranked.at(-1)]: 100 } }, 1)).toEqual([ranked.at(-1)]);
  const banned = Object.fromEntries(ranked.slice(0, 50).map((token) => [token, -Infinity]));
  expect(await draws({ temperature: 0, logitBias: banned }, 1)).toEqual([ranked[50]]);
  expect(await draws({ logitBias: Object.fromEntries(ranked.map((token) => [token, -Infinity])) }, 1)).toEqual([-1]);
});

test("penalties push each pick below the next", async () => {
  const { ranked, draws } = await setUp();
  for (const penalty of [{ presencePenalty: 50 }, { frequencyPenalty: 50 }, { repeatPenalty: 50 }]) {
    expect(await draws({ temperature: 0, ...penalty }, 10)).toEqual(ranked.slice(0, 10));
  }
});

test("DRY breaks a repeated run, and XTC removes the top choices", async () => {
  const { model, ranked, draw, draws } = await setUp();
  const sampler = new Sampler(model, { temperature: 0, dry: { multiplier: 50 } });
  sampler.accept(Int32Array.of(700, 701, 702, ranked[0], 900, 700, 701, 702));
  expect(await draw(sampler)).toBe(ranked[1]);
  expect(new Set(await draws({ topK: 3, xtc: { probability: 1, threshold: 0.001 } }, 20))).toEqual(
    new Set([ranked[2]]),
  );
});

test("bad options are named", async () => {
  const { model } = await setUp();
  expect(() => new Sampler(model, { temperature: NaN })).toThrow(failsWith("INVALID_ARGUMENT", /temperature/));
  expect(() => new Sampler(model, { top_k: 3 })).toThrow(failsWith("INVALID_ARGUMENT", /top_k.*topK/));
  expect(() => new Sampler(model, { logitBias: { 99999: 1 } })).toThrow(failsWith("INVALID_ARGUMENT", /99999/));
});
