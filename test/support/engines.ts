import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { expect, onTestFinished, vi } from "vitest";
import { loadEngine } from "../../src";
import { Context, Model, Tokenizer } from "../../src/llama";
import { Speculator } from "../../src/scheduler/speculator";
import { randomModel } from "./random-model";

export const MEMORY_KINDS = [
  ["dense", "llama"],
  ["sliding", "gemma3"],
  ["hybrid", "lfm2"],
  ["hybrid", "qwen35"],
  ["hybrid", "qwen4exp"],
  ["recurrent", "mamba"],
] as const;

/** The largest difference between cached and cold logits that rounding explains, for the F32 tiny models. */
export const TOLERANCE = Number(process.env.KVCHAT_TEST_TOLERANCE ?? 0.005);

export const short = { maxTokens: 6, temperature: 1, seed: 1, logitBias: { 2048: -Infinity, 2049: -Infinity } };

const threads = Number(process.env.KVCHAT_TEST_THREADS ?? 1);
/** On a build with a GPU, the tests put this many layers on it, instead of all. */
const gpuLayers = process.env.KVCHAT_TEST_GPU_LAYERS && Number(process.env.KVCHAT_TEST_GPU_LAYERS);

function disposedAfterTest(resource) {
  onTestFinished(() => resource.dispose());
  return resource;
}

export async function openEngine(source, options = {}) {
  return disposedAfterTest(await loadEngine(source, { gpuLayers, ...options }));
}

export async function tinyEngine(options = {}, model = {}) {
  return openEngine(await randomModel(model), { contextSize: 1024, threads, speculation: false, ...options });
}

export async function tinyContext(options = {}, modelOptions = {}) {
  const model = disposedAfterTest(await Model.load(await randomModel(modelOptions), { gpuLayers }));
  const context = disposedAfterTest(await Context.create(model, { size: 512, sequences: 3, threads, ...options }));
  return { model, context, tokenizer: new Tokenizer(model) };
}

export function temporaryFolder() {
  const folder = mkdtempSync(join(tmpdir(), "kvchat-test-"));
  onTestFinished(() => rmSync(folder, { recursive: true, force: true }));
  return folder;
}

export const failsWith = (code, message = /./) =>
  expect.objectContaining({ code, message: expect.stringMatching(message) });

export function maxDifference(a, b) {
  return a.reduce((largest, value, index) => Math.max(largest, Math.abs(value - b[index])), 0);
}

const realDecode = Context.prototype.decode;

/**
 * Watches the real decodes of every engine. Each draw records all the tokens that its sequence is believed
 * to hold, and the logits that came out. `force` replaces what is sampled, to script a reply.
 */
export function watchDecodes() {
  const watch = { draws: [], batches: [], force: [], onBatch: () => {} };
  const spy = vi.spyOn(Context.prototype, "decode").mockImplementation(async function (runs) {
    const pending = realDecode.call(this, runs);
    watch.onBatch(runs);
    const result = await pending;
    if (result.status !== "ok") return result;
    watch.batches.push(runs.map(({ tokens }) => tokens.length));
    let row = 0;
    for (const [index, { tokens, sampler, guessed = 0 }] of runs.entries()) {
      if (!sampler) continue;
      for (let step = 0; step <= result.confirmed[index]; step++) {
        const all = new Int32Array(tokens.buffer.slice(0, tokens.byteOffset + 4 * (tokens.length - guessed + step)));
        watch.draws.push({ tokens: all, logits: this.logits(row + step), sampler });
      }
      row += guessed + 1;
      if (watch.force.length > 0) result.sampled[index] = watch.force.shift();
    }
    return result;
  });
  onTestFinished(() => spy.mockRestore());
  return watch;
}

/** Returns a function that evaluates tokens from nothing, in a context of its own. */
export async function coldEvaluator(model, options = {}) {
  const context = disposedAfterTest(await Context.create(model, { size: 4096, threads: 1, ...options }));
  return async (tokens) => {
    context.remove(0);
    for (let at = 0; at < tokens.length; at += 512) {
      await realDecode.call(context, [{ sequence: 0, tokens: tokens.subarray(at, at + 512), outputs: 1 }]);
    }
    return context.logits();
  };
}

export async function expectColdEqual(model, draws, options = {}) {
  const cold = await coldEvaluator(model, options);
  expect(draws.length).toBeGreaterThan(0);
  for (const { tokens, logits } of draws) expect(maxDifference(logits, await cold(tokens))).toBeLessThan(TOLERANCE);
}

/** On a model this small, the costs that speculation measures are noise. */
export function ignoreTiming() {
  const { learn } = Speculator.prototype;
  const timing = vi.spyOn(Speculator.prototype, "learn").mockImplementation(function (outcomes) {
    learn.call(this, outcomes, 0, 1000);
  });
  onTestFinished(() => timing.mockRestore());
}
