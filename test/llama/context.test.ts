import fc from "fast-check";
import { describe, expect, test } from "vitest";
import { Context, Model, Sampler } from "../../src/llama";
import { text } from "../../src/models/convert/gguf-writer";
import { failsWith, MEMORY_KINDS, maxDifference, TOLERANCE, tinyContext } from "../support/engines";
import { randomModel } from "../support/random-model";

const range = (length, from = 300) => Int32Array.from({ length }, (_, index) => from + index);

async function logitsAfter(context, sequence, tokens) {
  expect((await context.decode([{ sequence, tokens, outputs: 1 }])).status).toBe("ok");
  return context.logits();
}

describe.each(MEMORY_KINDS)("%s memory (%s)", (kind, architecture) => {
  test("a saved, a copied and the original sequence go on alike", async () => {
    const { model, context } = await tinyContext({}, { architecture });
    expect(model.info.memory).toBe(kind);
    await logitsAfter(context, 0, range(40));
    await context.restore(1, await context.save(0));
    context.copy(0, 2);
    const expected = await logitsAfter(context, 0, range(3));
    expect(maxDifference(await logitsAfter(context, 1, range(3)), expected)).toBeLessThan(TOLERANCE);
    expect(maxDifference(await logitsAfter(context, 2, range(3)), expected)).toBeLessThan(TOLERANCE);
    expect([0, 1, 2].map((sequence) => context.length(sequence))).toEqual([43, 43, 43]);
  });

  test("damaged state is an error that leaves other sequences alone", async () => {
    const { context } = await tinyContext({}, { architecture });
    await logitsAfter(context, 0, range(30));
    const state = await context.save(0);
    for (const bad of [state.slice(0, -1), state.slice(0, 40), new Uint8Array(0), Uint8Array.of(...state, 0)]) {
      await expect(context.restore(1, bad)).rejects.toEqual(failsWith("INVALID_STATE"));
      expect(context.length(1)).toBe(0);
    }
    const damage = fc.array(fc.tuple(fc.nat(420), fc.nat(255)), { minLength: 1, maxLength: 4 });
    const survives = async (edits) => {
      const damaged = state.slice();
      for (const [offset, value] of edits) damaged[offset] = value;
      const use = () => context.decode([{ sequence: 1, tokens: range(2) }]);
      await context
        .restore(1, damaged)
        .then(use)
        .catch((error) => expect(error.name).toBe("KvchatError"));
      context.remove(1);
    };
    await fc.assert(fc.asyncProperty(damage, survives), { seed: 1, numRuns: 200 });
    expect(await context.save(0)).toEqual(state);
  });
});

test("one batch serves several sequences as if each were alone", async () => {
  const { model, context } = await tinyContext();
  const alone = [await logitsAfter(context, 0, range(9)), await logitsAfter(context, 1, range(20, 700))];
  for (const sequence of [0, 1]) context.remove(sequence);
  const { sampled } = await context.decode([
    { sequence: 0, tokens: range(9), sampler: new Sampler(model, { temperature: 0 }) },
    { sequence: 1, tokens: range(20, 700), outputs: 1 },
  ]);
  expect([...sampled]).toEqual([alone[0].indexOf(Math.max(...alone[0])), -1]);
  for (const row of [0, 1]) expect(maxDifference(context.logits(row), alone[row])).toBeLessThan(TOLERANCE);
});

test("a shift moves keys to where evaluation would have put them", async () => {
  const { context } = await tinyContext({}, { shape: { layers: 1 } });
  await logitsAfter(context, 0, range(30));
  context.remove(0, 0, 10);
  context.shift(0, -10, 10);
  await expect(context.save(0)).rejects.toEqual(failsWith("BUSY", /shift/));
  const shifted = await logitsAfter(context, 0, range(1, 330));
  expect(maxDifference(shifted, await logitsAfter(context, 1, range(21, 310)))).toBeLessThan(TOLERANCE);
  expect(() => context.shift(0, -1)).toThrow(failsWith("INVALID_ARGUMENT", /delta/));
});

test.each([
  ["M-RoPE", {}, { architecture: "qwen35" }],
  ["recurrent state", {}, { architecture: "mamba" }],
  ["quantised keys", { kvType: "q8_0" }, {}],
  ["YaRN", {}, { metadata: { "llama.rope.scaling.type": text("yarn") } }],
])("shifting is refused with %s", async (_name, options, model) => {
  const { context } = await tinyContext(options, model);
  await logitsAfter(context, 0, range(8));
  expect(() => context.shift(0, 1)).toThrow(failsWith("UNSUPPORTED"));
});

test("what would abort llama.cpp is an error", async () => {
  const { model, context } = await tinyContext({ batchSize: 32 });
  const run = (fields) => context.decode([{ sequence: 0, tokens: range(4), ...fields }]);
  const other = await Model.load(await randomModel({ seed: 2 }));
  const calls = [
    () => context.decode([]),
    () => run({ tokens: range(0) }),
    () => run({ tokens: range(33) }),
    () => run({ tokens: Int32Array.of(-1) }),
    () => run({ tokens: Int32Array.of(1e6) }),
    () => run({ tokens: [1, 2] }),
    () => run({ sequence: 3 }),
    () => run({ outputs: 4 }),
    () => run({ sampler: new Sampler(model), outputs: 0 }),
    () => run({ sampler: new Sampler(other) }),
    () => context.decode([0, 0].map((sequence) => ({ sequence, tokens: range(1) }))),
    () => context.logits(),
    () => context.embed(range(1)),
    () => context.remove(256),
    () => context.copy(0, -1),
    () => context.save(300),
    () => Context.create(model, { sequences: 257 }),
    () => Context.create(model, { sequences: 4, maxOutputs: 2 }),
    () => Context.create(model, { size: 16, batchSize: 64 }),
    () => Context.create(model, { threads: 0 }),
  ];
  for (const call of calls)
    await expect((async () => call())(), String(call)).rejects.toEqual(failsWith("INVALID_ARGUMENT"));
  expect(context.length(0)).toBe(0);
  expect((await run({})).status).toBe("ok");
});

test("a full pool adds nothing, and says so", async () => {
  const { context } = await tinyContext({ size: 256 });
  await logitsAfter(context, 0, range(200));
  expect((await context.decode([{ sequence: 1, tokens: range(100) }])).status).toBe("full");
  expect(context.length(1)).toBe(0);
  await expect(context.restore(1, await context.save(0))).rejects.toEqual(failsWith("CACHE_FULL"));
});

test("a busy context refuses other calls, and disposal waits for it", async () => {
  const { model, context } = await tinyContext();
  const pending = context.decode([{ sequence: 0, tokens: range(500) }]);
  expect(() => context.remove(0)).toThrow(failsWith("BUSY"));
  await model.dispose();
  await context.dispose();
  expect(["ok", "interrupted"]).toContain((await pending).status);
  expect(() => context.length(0)).toThrow(failsWith("DISPOSED"));
  expect(() => new Sampler(model)).toThrow(failsWith("DISPOSED"));
});

test("saved state follows the tokens, not the pool", async () => {
  const { context } = await tinyContext({ size: 16_384 });
  await logitsAfter(context, 0, range(300));
  const keysAndValues = 300 * 2 * 2 * 64 * 2;
  expect((await context.save(0)).length / keysAndValues).toBeCloseTo(1, 1);
});

test("Q8_0 KV is half the size and close to F16", async () => {
  const [full, small] = [(await tinyContext()).context, (await tinyContext({ kvType: "q8_0" })).context];
  expect(maxDifference(await logitsAfter(full, 0, range(150)), await logitsAfter(small, 0, range(150)))).toBeLessThan(
    0.1,
  );
  expect(small.usedBytes() / full.usedBytes()).toBeCloseTo(0.54, 1);
});

test.each([
  ["an encoder", { architecture: "bert", vocabulary: "bert-bge" }],
  ["a decoder", {}],
])("%s embeds each text independently", async (_name, model) => {
  const { context, tokenizer } = await tinyContext({ embeddings: true, sequences: 1 }, model);
  const embed = (input) => context.embed(tokenizer.encode(input, { addSpecial: true }));
  const [first, other, again] = [await embed("a red door"), await embed("seven ships"), await embed("a red door")];
  expect(first).toHaveLength(128);
  expect(again).toEqual(first);
  expect(maxDifference(first, other)).toBeGreaterThan(0.1);
});

test("a sequence whose cells lie between others' is saved and restored without touching theirs", async () => {
  const { context } = await tinyContext();
  for (let step = 0; step < 40; step++)
    await context.decode([0, 1, 2].map((sequence) => ({ sequence, tokens: Int32Array.of(5 + step + sequence) })));
  const saveAll = async () => [await context.save(0), await context.save(1), await context.save(2)];
  const before = await saveAll();
  await context.restore(1, before[0]);
  expect(await context.save(1)).not.toEqual(before[1]);
  await context.restore(1, before[1]);
  expect(await saveAll()).toEqual(before);
});
