import { copyFileSync, readFileSync, realpathSync, statSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test, vi } from "vitest";
import { Conversation, loadEngine } from "../../src";
import { Context, Model } from "../../src/llama";
import { cpuSupport } from "../../src/llama/devices";
import { failsWith, maxDifference, openEngine, short, temporaryFolder } from "../support/engines";
import { LAYOUTS } from "../support/random-blocks";
import { randomAdapter, randomModel } from "../support/random-model";

const hasMatrixKernel = cpuSupport().matrixKernel;

// 2,080 tokens, so that the embeddings are whole panels and get packed too.
const markup = [["<|im_end|>", "<|im_start|>"], Array.from({ length: 30 }, (_, index) => `<extra${index}>`)];
const quantized = (options = {}) =>
  randomModel({
    quantization: "Q4_K_M",
    markup,
    ...options,
    shape: { width: 256, feedForward: 512, ...options.shape },
  });

async function load(path, options = {}) {
  const lines = [];
  const model = await Model.load(path, { gpu: false, logger: (line) => lines.push(line), ...options });
  onTestFinished(() => model.dispose());
  await vi.waitFor(() => expect(lines.join()).toContain("model buffer size"));
  const sizes = [...lines.join("\n").matchAll(/(\S+) model buffer size = +([\d.]+) MiB/g)];
  return { model, buffers: Object.fromEntries(sizes.map(([, name, size]) => [name, size * 2 ** 20])) };
}

/** With two outputs, even the last layer multiplies more than one token. */
async function logitsOf({ model }, length = 23, outputs = 2) {
  const context = await Context.create(model, { size: 256, threads: 1, maxOutputs: outputs });
  onTestFinished(() => context.dispose());
  await context.decode([{ sequence: 0, tokens: Int32Array.from({ length }, (_, at) => (at * 631) % 2080), outputs }]);
  return context.logits(outputs - 1);
}

test.runIf(hasMatrixKernel).each([
  ...Object.keys(LAYOUTS).flatMap((quantization) => [
    [`${quantization}`, { quantization }],
    [`${quantization} experts`, { quantization, architecture: "qwen3moe" }],
  ]),
  ["ragged", { shape: { width: 288, feedForward: 416 }, markup: undefined }],
])("%s weights give the same logits packed as mapped", async (_name, options) => {
  const path = await quantized(options);
  const [packed, mapped] = [await load(path), await load(path, { mmap: true })];
  expect(Object.keys(packed.buffers)).toContain("CPU_KVCHAT");
  expect(Object.keys(mapped.buffers)).toEqual(["CPU_Mapped"]);
  const logits = await logitsOf(packed);
  expect(Math.max(...logits)).toBeGreaterThan(1);
  expect(maxDifference(logits, await logitsOf(mapped))).toBe(0);
  // A single token over mapped weights is left to llama.cpp, which rounds a little differently.
  expect(maxDifference(await logitsOf(packed, 1, 1), await logitsOf(mapped, 1, 1))).toBeLessThan(0.15);
});

test.runIf(hasMatrixKernel)("an adapter applies to packed weights", async () => {
  const [path, adapters] = [await quantized(), [await randomAdapter(1, 256)]];
  const adapted = await logitsOf(await load(path, { adapters }));
  expect(maxDifference(adapted, await logitsOf(await load(path, { adapters, mmap: true })))).toBe(0);
  expect(maxDifference(adapted, await logitsOf(await load(path)))).toBeGreaterThan(0.1);
});

test.runIf(hasMatrixKernel)("the weights are held once, though the embeddings have two uses", async () => {
  const { model, buffers } = await load(await quantized());
  expect(Object.values(buffers).reduce((a, b) => a + b) / model.info.bytes).toBeCloseTo(1, 1);
});

test.runIf(process.platform === "linux")("the file is mapped only on request", async () => {
  const path = join(realpathSync(temporaryFolder()), "model.gguf");
  copyFileSync(await quantized(), path);
  await openEngine(path, { threads: 1 });
  expect(readFileSync("/proc/self/maps", "utf8")).not.toContain(path);
  await openEngine(path, { threads: 1, mmap: true });
  expect(readFileSync("/proc/self/maps", "utf8")).toContain(path);
  await expect(loadEngine(path, { mmap: "yes" })).rejects.toEqual(failsWith("INVALID_ARGUMENT", /mmap/));
});

test("a model too large for the memory is mapped, unless that is refused", async () => {
  const path = await quantized();
  expect((await load(path)).model.mapped).toBe(false);
  const limit = vi.spyOn(process, "constrainedMemory").mockReturnValue(statSync(path).size);
  onTestFinished(() => limit.mockRestore());
  expect((await load(path)).model.mapped).toBe(true);
  expect((await load(path, { mmap: false })).model.mapped).toBe(false);
});

test.each([
  ["quantised", { quantization: "Q4_K_M" }],
  ["F32", { quantization: undefined }],
])("replacing or emptying the file of a loaded %s model changes nothing", async (_name, options) => {
  const folder = temporaryFolder();
  const path = join(folder, "model.gguf");
  copyFileSync(await quantized(options), path);
  const engine = await openEngine(path, { threads: 1, speculation: false });
  // Another owner each time, so that nothing comes from the cache.
  const reply = async (owner) => (await new Conversation(engine, { owner }).send("hello", short)).text;
  const before = await reply("a");
  writeFileSync(path, readFileSync(await quantized({ ...options, seed: 2 })));
  expect(await reply("b")).toBe(before);
  truncateSync(path);
  expect(await reply("c")).toBe(before);

  const chat = new Conversation(engine);
  await chat.send("hello", short);
  await chat.save(join(folder, "chat.kvchat"));
  expect((await Conversation.restore(engine, join(folder, "chat.kvchat"))).messages).toEqual(chat.messages);
});
