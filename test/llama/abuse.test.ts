import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";
import { expect, test } from "vitest";
import { Context, KvchatError, Model, Sampler, Tokenizer } from "../../src/llama";
import { tinyContext } from "../support/engines";
import { seeded } from "../support/random";
import { randomModel } from "../support/random-model";

setFlagsFromString("--expose-gc");
const collectGarbage = runInNewContext("gc");

const detach = (array) => {
  structuredClone(array.buffer, { transfer: [array.buffer] });
  return array;
};
const shrunk = (Type) => {
  const array = new Type(new ArrayBuffer(64, { maxByteLength: 64 }), 16, 8);
  array.buffer.resize(4);
  return array;
};
const OPTION_NAMES =
  `size sequences batchSize maxOutputs kvType embeddings partial parseSpecial addSpecial continues inReply temperature topK topP
  minP seed penaltyWindow repeatPenalty dry xtc logitBias grammar gpuLayers adapters vocabularyOnly`.split(/\s+/);

/** NATIVE_FAILURE is not among them: it would mean that llama.cpp, not a check of ours, met the wrong value. */
const REFUSALS = ["INVALID_ARGUMENT", "INVALID_STATE", "BUSY", "DISPOSED", "NOT_FOUND", "UNSUPPORTED", "CACHE_FULL"];

test.each(["llama", "gemma3", "qwen35", "mamba"])(
  "seeded wrong calls on %s are refused with a code",
  async (architecture) => {
    const random = seeded(architecture.length);
    const pick = (items) => items[Math.floor(random() * items.length)];
    const outcomes = { ok: 0, refused: 0 };
    for (let round = 0; round < 8; round++) {
      const { model, context, tokenizer } = await tinyContext(
        { maxOutputs: 8, embeddings: round === 7 },
        { architecture },
      );
      const sampler = new Sampler(model);
      const states = [new Uint8Array(9)];
      const tokens = () => Int32Array.from({ length: pick([1, 2, 40]) }, () => pick([5, 300, 2048]));
      const plain = () =>
        pick([
          0,
          0,
          1,
          1,
          2,
          3,
          7,
          -1,
          255,
          2 ** 29,
          2 ** 31,
          2 ** 53,
          0.5,
          NaN,
          Infinity,
          "",
          "x\0\uD800",
          true,
          null,
          undefined,
          1n,
          Symbol.iterator,
          [],
          {},
          () => {},
        ]);
      const typed = () =>
        pick([
          tokens(),
          tokens(),
          Int32Array.of(-1),
          new Float32Array(3),
          pick(states),
          detach(tokens()),
          detach(new Uint8Array(9)),
          shrunk(Int32Array),
          shrunk(Uint8Array),
          new Int32Array(new SharedArrayBuffer(8)),
        ]);
      const options = () => ({ [pick(OPTION_NAMES)]: pick([plain(), { 5: plain() }]) });
      const run = () => ({
        sequence: pick([0, 1, 2]),
        tokens: tokens(),
        sampler: pick([sampler, undefined]),
        ...(random() < 0.4 && {
          [pick(["sequence", "tokens", "sampler", "guessed", "outputs"])]: pick([plain, typed])(),
        }),
      });
      const anything = () =>
        pick([
          plain,
          plain,
          typed,
          options,
          () => pick([model, context, sampler, { handle: context.handle }, { handle: 1 }]),
        ])();
      const mostly = (usual) => (random() < 0.75 ? usual : anything());
      const methods = [model, context, tokenizer, sampler].flatMap((object) =>
        Object.getOwnPropertyNames(Object.getPrototypeOf(object))
          .filter((name) => !/constructor|dispose|^name$|^lead$/.test(name))
          .map(
            (name) => () =>
              object[name](
                mostly(pick([0, 1, 2, tokens(), "text"])),
                ...[0, 1, 2].slice(pick([0, 1, 2, 3])).map(() => mostly(pick([0, 1, 2, 9]))),
              ),
          ),
      );
      const calls = [
        ...methods,
        ...Array(6).fill(() => context.decode(Array.from({ length: pick([1, 1, 2]) }, run))),
        () => context.save(pick([0, 1]), { partial: random() < 0.5 }).then((state) => states.push(state)),
        () => context.restore(pick([0, 1, 2]), mostly(pick(states)), { partial: random() < 0.5 }),
        () => new Sampler(mostly(model), options(), anything()).accept(tokens()),
        () => new Tokenizer(anything()),
        () => Model.load(anything(), options()),
        () =>
          Context.create(mostly(model), { threads: 1, ...options(), size: pick([1, 64, -1]) }).then((made) =>
            made.dispose(),
          ),
      ];
      const pending = [];
      for (let step = 0; step < 500; step++) {
        if (step > 400 && random() < 0.03) pending.push(pick([model, context, sampler]).dispose());
        const call = pick(calls);
        const outcome = (async () => call())().then(
          () => outcomes.ok++,
          (error) => {
            outcomes.refused++;
            expect(error, error.stack).toBeInstanceOf(KvchatError);
            // The calls include `interrupt` and `dispose`, which may catch an embedding under way.
            const codes = /embedding was interrupted/.test(error.message) ? ["ABORTED"] : REFUSALS;
            expect(codes, error.message).toContain(error.code);
          },
        );
        // Leaving a call pending makes the next ones meet a busy context.
        if (random() < 0.85) await outcome;
        else pending.push(outcome);
      }
      await Promise.all(pending);
    }
    expect(outcomes).toEqual({ ok: expect.toSatisfy((n) => n > 200), refused: expect.toSatisfy((n) => n > 1000) });
  },
);

test("buffers cannot be pulled from under a running call", async () => {
  const { context } = await tinyContext();
  const tokens = new Int32Array(400).fill(300);
  const decoding = context.decode([{ sequence: 0, tokens }]);
  detach(tokens);
  collectGarbage();
  expect((await decoding).status).toBe("ok");

  const state = await context.save(0);
  context.remove(0);
  const restoring = context.restore(1, state);
  await (async () => detach(state))().catch(() => {});
  collectGarbage();
  await restoring;
  expect([context.length(1), state.length > 0]).toEqual([400, true]);
  await expect(context.restore(1, new Uint8Array(new ArrayBuffer(8, { maxByteLength: 9 })))).rejects.toThrow(
    "fixed size",
  );
});

test("objects that are collected in mid-call finish it", async () => {
  for (let round = 0; round < 10; round++) {
    const start = async () => {
      const model = await Model.load(await randomModel());
      const context = await Context.create(model, { threads: 1 });
      return [context.decode([{ sequence: 0, tokens: new Int32Array(500), sampler: new Sampler(model) }])];
    };
    const [decoding] = await start();
    collectGarbage();
    expect((await decoding).sampled[0]).toBeGreaterThanOrEqual(0);
  }
});
