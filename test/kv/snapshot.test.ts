import { copyFileSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import fc from "fast-check";
import { expect, test } from "vitest";
import { Conversation, truncateHead } from "../../src";
import { STATE_FORMAT } from "../../src/kv/fingerprint";
import { frameData, frameJson } from "../../src/kv/format";
import { real } from "../../src/models/convert/gguf-writer";
import { scriptedEngine } from "../../src/testing";
import pin from "../../vendor/pin.json";
import {
  expectColdEqual,
  failsWith,
  MEMORY_KINDS,
  openEngine,
  short,
  temporaryFolder,
  tinyEngine,
  watchDecodes,
} from "../support/engines";
import { words } from "../support/random";
import { randomAdapter, randomModel } from "../support/random-model";
import { readSnapshot } from "../support/snapshots";

async function saved(engine, options = {}) {
  const path = join(temporaryFolder(), "chat.kvchat");
  const chat = new Conversation(await engine, { system: words(280, 0), owner: "u", state: { n: 1 }, ...options });
  await chat.send("one", short);
  await chat.regenerate({ ...short, seed: 2 });
  const { usage } = await chat.send("two", short);
  await chat.save(path);
  return { chat, path, held: usage.promptTokens + usage.generatedTokens - 1 };
}

test.each(
  MEMORY_KINDS.flatMap((kind) => [
    [...kind, 1e8],
    [...kind, 0],
  ]),
)(
  "%s state (%s) is really reused after a restore, with a RAM tier of %i bytes",
  async (_kind, architecture, memoryBytes) => {
    const open = (contextSize) => tinyEngine({ contextSize, cache: { memoryBytes } }, { architecture });
    const { chat, path, held } = await saved(open(1024));
    const engine = await open(2048);
    const restored = await Conversation.restore(engine, path);
    expect([restored.toJSON(), restored.coldReason]).toEqual([chat.toJSON(), undefined]);
    const watch = watchDecodes();
    expect((await restored.send("three", short)).usage.cachedTokens).toBeGreaterThanOrEqual(held);
    await expectColdEqual(engine.model, watch.draws);
  },
);

test("the file follows the tokens, not the window, and only its owner can read it", async () => {
  const { path, held } = await saved(tinyEngine({ contextSize: 32_000 }));
  expect(statSync(path).size / (held * 512)).toSatisfy((ratio) => ratio > 1 && ratio < 1.15);
  if (process.platform !== "win32") expect(statSync(path).mode & 0o777).toBe(0o600);
});

test("it holds nothing of another conversation that shares its segments", async () => {
  const engine = await tinyEngine({ parallel: 1 });
  await new Conversation(engine).send(`${words(30, 1)} ${"secret ".repeat(50)}`, short);
  const chat = new Conversation(engine);
  const { usage } = await chat.send(words(30, 1), short);
  const path = join(temporaryFolder(), "chat.kvchat");
  await chat.save(path);
  const { kv } = await readSnapshot(path);
  expect(kv.segments.map(({ tokens }) => engine.tokenizer.decode(tokens)).join("")).not.toContain("secret");
  expect(statSync(path).size).toBeLessThan((usage.promptTokens + 20) * 600);
});

test.each([
  ["other weights", /another model/, () => tinyEngine({}, { seed: 2 })],
  ["other RoPE settings", /another model/, () => tinyEngine({}, { metadata: { "llama.rope.freq_base": real(500) } })],
  ["an adapter", /other adapters/, async () => tinyEngine({ adapters: [await randomAdapter(1)] })],
  ["another KV type", /KV type/, () => tinyEngine({ kvType: "q8_0" })],
  ["another template", /prompt has changed/, () => tinyEngine({ chatTemplate: "zephyr" })],
])("with %s, it opens cold and says why", async (_name, reason, open) => {
  const { chat, path } = await saved(tinyEngine());
  const restored = await Conversation.restore(await open(), path);
  expect([restored.messages, restored.coldReason]).toEqual([chat.messages, expect.stringMatching(reason)]);
  expect((await restored.send("three", short)).usage.cachedTokens).toBe(0);
});

test("a copy of the model is the same model, until one weight changes", async () => {
  const { path } = await saved(tinyEngine());
  const copy = join(temporaryFolder(), "copy.gguf");
  const reason = async () => (await Conversation.restore(await openEngine(copy), path)).coldReason;
  copyFileSync(await randomModel(), copy);
  expect(await reason()).toBeUndefined();
  const bytes = readFileSync(copy);
  bytes[bytes.length - 77_776] ^= 1;
  writeFileSync(copy, bytes);
  expect(await reason()).toMatch(/another model/);
});

test("shifted state is not saved as if it were exact", async () => {
  const { path } = await saved(tinyEngine(), { window: truncateHead({ kv: "shift" }) });
  const engine = await tinyEngine();
  const { kv } = await readSnapshot(path);
  const text = kv.segments.map(({ tokens }) => engine.tokenizer.decode(tokens)).join("");
  expect([text.includes(words(280, 0)), text.includes("assistant")]).toEqual([true, false]);
});

test("damage to the KV part costs time; to the messages, it is an error; others are unaffected", async () => {
  const { chat, path } = await saved(tinyEngine());
  const engine = await tinyEngine();
  const original = readFileSync(path);
  const messagesEnd = 20 + original.readUInt32LE(12);
  const offsets = fc.oneof(fc.nat(messagesEnd + 4000), fc.nat(original.length - 1));
  const survives = async (offset, flip, cut) => {
    const damaged = Buffer.from(cut ? original.subarray(0, offset) : original);
    if (!cut) damaged[offset] ^= flip;
    writeFileSync(path, damaged);
    const restoring = Conversation.restore(engine, path);
    if (offset < messagesEnd)
      return void (await expect(restoring).rejects.toMatchObject({
        code: expect.stringMatching(/DAMAGED|UNSUPPORTED/),
      }));
    expect(await restoring).toMatchObject({
      messages: chat.messages,
      coldReason: expect.stringMatching(/checksum|cut short|no KV/),
    });
  };
  await fc.assert(fc.asyncProperty(offsets, fc.integer({ min: 1, max: 255 }), fc.boolean(), survives), {
    seed: 1,
    numRuns: 500,
  });
  await expect(Conversation.restore(engine, `${path}.none`)).rejects.toEqual(failsWith("NOT_FOUND"));
  expect((await new Conversation(engine).send("hello", short)).stopReason).toBe("maxTokens");
});

test("nonsense behind valid checksums is an error or a cold start, never a crash", async () => {
  const { chat, path } = await saved(tinyEngine());
  const engine = await tinyEngine();
  const { kv } = await readSnapshot(path);
  const preamble = readFileSync(path).subarray(0, 12);
  const index = {
    fingerprint: kv.fingerprint,
    segments: [{ start: 0, tokens: [...kv.segments[0].tokens] }],
    checkpoints: [],
    checksum: "xxh3",
  };
  const mutated = (value) =>
    fc.oneof(
      fc.constant(value),
      fc
        .tuple(fc.constantFrom(...Object.keys(value)), fc.jsonValue())
        .map(([key, item]) => ({ ...value, [key]: item })),
    );
  const survives = async (conversation, kv, bytes) => {
    const parts = (await Promise.all([frameJson(conversation), frameJson(kv), frameData(bytes)])).flat();
    writeFileSync(path, Buffer.concat([preamble, ...parts]));
    const use = (restored) => restored.send("hi", short);
    await Conversation.restore(engine, path).then(use, (error) => expect(error.code).toMatch(/DAMAGED|UNSUPPORTED/));
  };
  await fc.assert(fc.asyncProperty(mutated(chat.toJSON()), mutated(index), fc.uint8Array(), survives), {
    seed: 1,
    numRuns: 200,
  });
});

test("a snapshot of format version 1 opens whole", async () => {
  const fixture = (name) => join(__dirname, "../fixtures", name);
  const chat = await Conversation.restore(scriptedEngine([]), fixture("snapshot-v1.kvchat"));
  expect(JSON.parse(JSON.stringify(chat))).toEqual(JSON.parse(readFileSync(fixture("conversation-v1.json"), "utf8")));
  expect((await readSnapshot(fixture("snapshot-v1.kvchat"))).kv).toMatchObject({
    fingerprint: { kvType: "f16" },
    segments: [{ start: 0 }, {}],
  });
});

test("the state format is named by the pinned tree", () => {
  expect(STATE_FORMAT).toBe(pin.tree);
});
