import { join } from "node:path";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { Conversation, fileStore, truncateHead } from "../../src";
import { defer } from "../../src/core/lifetime";
import { Projector } from "../../src/llama/projector";
import { maxDifference, short, TOLERANCE, temporaryFolder, watchDecodes } from "../support/engines";
import { startOnLoopback } from "../support/llama-server";
import { asking, dataUrl, noise, randomProjector, VISION_KINDS, visionEngine, visionModel } from "../support/pictures";
import { words } from "../support/random";
import { randomModel } from "../support/random-model";

const options = { ...short, maxTokens: 3 };

function watchTiles() {
  const [encode, evaluate] = [vi.spyOn(Projector.prototype, "encode"), vi.spyOn(Projector.prototype, "evaluate")];
  onTestFinished(() => void [encode.mockRestore(), evaluate.mockRestore()]);
  return () => ({ encoded: encode.mock.calls.length, evaluated: evaluate.mock.calls.length });
}

describe.each(Object.keys(VISION_KINDS))("with the projector %s", (kind) => {
  /** The last turn's logits are those that a new engine gives for the same history. */
  async function expectAsCold(chat, watch, behaviour = {}) {
    const warm = watch.draws.at(-options.maxTokens);
    await Conversation.fromJSON(await visionEngine(kind), chat.toJSON(), behaviour).regenerate(options);
    const cold = watch.draws.at(-options.maxTokens);
    expect(warm.tokens).toEqual(cold.tokens);
    expect(maxDifference(warm.logits, cold.logits)).toBeLessThan(TOLERANCE);
  }

  test("an image is encoded and evaluated once, through turns, forks, snapshots and restarts", async () => {
    const [folder, watch, tiles] = [temporaryFolder(), watchDecodes(), watchTiles()];
    const [cache, location] = [{ dir: join(folder, "kv") }, { store: fileStore(join(folder, "chats")), id: "a" }];
    const engine = await visionEngine(kind, { cache, speculation: false });
    const chat = await Conversation.create(engine, { ...location, system: "Look." });
    const { usage: first } = await chat.send(asking(noise(1)), options);
    const once = tiles();
    expect([once.encoded, first.evaluatedTokens]).toEqual([once.evaluated, first.promptTokens]);

    expect((await chat.send("And then?", options)).usage.cachedTokens).toBeGreaterThanOrEqual(first.promptTokens);
    await chat.fork().send("Or else?", options);
    await chat.save(join(folder, "chat.kvchat"));
    await engine.idle();
    await (await Conversation.restore(await visionEngine(kind), join(folder, "chat.kvchat"))).send("More", options);
    const reopened = await Conversation.open(await visionEngine(kind, { cache }), location);
    expect((await reopened.send("More", options)).usage.cachedTokens).toBeGreaterThan(first.promptTokens);
    expect(tiles()).toEqual(once);
    await expectAsCold(reopened, watch);
  });

  test("an edit keeps the image, and does not encode it again", async () => {
    const [chat, watch, tiles] = [new Conversation(await visionEngine(kind)), watchDecodes(), watchTiles()];
    await chat.send(asking(noise(1)), options);
    const once = tiles();
    await chat.edit(chat.messages[0].id, "Who is it?", options);
    expect(chat.messages[0]).toMatchObject({ content: "Who is it?", parts: [{ data: dataUrl(noise(1)) }, {}] });
    expect(tiles()).toEqual(once);
    await expectAsCold(chat, watch);
  });

  test("a window that moves does not encode its images again", async () => {
    const behaviour = { window: truncateHead({ maxMessages: 4, keep: 0.8 }) };
    const [chat, watch, tiles] = [new Conversation(await visionEngine(kind), behaviour), watchDecodes(), watchTiles()];
    await chat.send(words(20, 1), options);
    await chat.send(asking(noise(1)), options);
    const { encoded } = tiles();
    expect((await chat.send("And?", options)).window.omitted).toBe(2);
    expect(tiles()).toEqual({ encoded, evaluated: 2 * encoded });
    await expectAsCold(chat, watch, behaviour);
  });

  test("chats that run at once, in a small pool, each see their own images", async () => {
    const engine = await visionEngine(kind, { contextSize: 512, speculation: true });
    const ask = (each, seed) =>
      new Conversation(each, { owner: "a" }).send([...asking(noise(seed)), ...asking(noise(9), words(60, 1))], {
        ...options,
        logprobs: 0,
      });
    const together = await Promise.all([1, 2, 3, 4, 5].map((seed) => ask(engine, seed)));
    const chances = together.map(({ logprobs }) => logprobs[0].logprob);
    expect(new Set(chances).size).toBe(5);
    expect((await ask(await visionEngine(kind), 4)).logprobs[0].logprob).toBeCloseTo(chances[3], 2);
  });

  const server = process.env.KVCHAT_TEST_LLAMA_SERVER;
  test.runIf(server)("the text after an image has llama-server's chances", async () => {
    const [model, projector] = [await randomModel(visionModel(kind)), await randomProjector(kind)];
    const { url, child } = await startOnLoopback(server, ["-m", model, "--mmproj", projector, "-c", "2048", "-t", "1"]);
    onTestFinished(() => void child.kill("SIGKILL"));
    const content = [
      { type: "image_url", image_url: { url: dataUrl(noise(1)) } },
      { type: "text", text: "What is it?" },
    ];
    const body = {
      messages: [{ role: "user", content }],
      max_tokens: 1,
      temperature: 0,
      logprobs: true,
      top_logprobs: 1,
    };
    const theirs = await (
      await fetch(`${url}/v1/chat/completions`, { method: "POST", body: JSON.stringify(body) })
    ).json();
    const own = await new Conversation(await visionEngine(kind)).send(asking(noise(1)), {
      maxTokens: 1,
      temperature: 0,
      logprobs: 0,
    });
    expect(own.usage.promptTokens).toBe(theirs.usage.prompt_tokens);
    expect(own.logprobs[0].logprob).toBeCloseTo(theirs.choices[0].logprobs.content[0].logprob, 2);
  });
});

test("a snapshot that was made with another projector goes cold", async () => {
  const [chat, path] = [new Conversation(await visionEngine()), join(temporaryFolder(), "chat.kvchat")];
  await chat.send(asking(noise(1)), options);
  await chat.save(path);
  const other = await visionEngine("idefics3", { projector: await randomProjector("idefics3", 2) });
  expect((await Conversation.restore(other, path)).coldReason).toMatch(/another model/);
});

test("other streams go on while an image is encoded, and an abort ends that", async () => {
  const [engine, tiles] = [await visionEngine(), watchTiles()];
  const [begun, held] = [defer(), defer()];
  vi.mocked(Projector.prototype.encode).mockImplementationOnce(async function (...given) {
    begun.resolve();
    await held.promise;
    return this.encode(...given);
  });
  const reply = new Conversation(engine).send(
    [1, 2, 3, 4, 5, 6].flatMap((seed) => asking(noise(seed))),
    options,
  );
  await begun.promise;
  await new Conversation(engine).send("Hello", { ...options, maxTokens: 1 });
  reply.abort();
  expect((await reply).stopReason).toBe("aborted");
  held.resolve();
  expect(tiles().evaluated).toBe(0);
  expect((await new Conversation(engine).send(asking(noise(1)), options)).usage.generatedTokens).toBe(3);
});
