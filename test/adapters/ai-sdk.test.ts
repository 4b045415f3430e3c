import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { expect, test } from "vitest";
import { z } from "zod";
import { truncateHead } from "../../src";
import { kvchat } from "../../src/adapters/ai-sdk";
import { scriptedEngine } from "../../src/testing";
import { failsWith, tinyEngine } from "../support/engines";
import { CALL, scriptedModel } from "../support/scripted-model";

const tools = {
  weather: tool({ inputSchema: z.object({ city: z.string() }), execute: async ({ city }) => ({ city, degrees: -3 }) }),
};

test("a history that comes back as text hits the cache, whatever tokens the model chose", async () => {
  const { engine, say } = await scriptedModel({ chatTemplate: "chatml" });
  const model = kvchat(engine);
  say([..."the other people"], "ok");
  const messages = [{ role: "user", content: "hello" }];
  const first = await generateText({ model, system: "Be brief.", messages });
  expect(first).toMatchObject({ text: "the other people", finishReason: "stop", usage: { outputTokens: 16 } });
  const next = [...messages, ...first.response.messages, { role: "user", content: "more" }];
  const { usage } = await generateText({ model, system: "Be brief.", messages: next });
  expect(usage.inputTokenDetails.cacheReadTokens).toBeGreaterThanOrEqual(first.usage.totalTokens);
  const stranger = await generateText({
    model,
    system: "Be brief.",
    messages: next,
    maxOutputTokens: 1,
    providerOptions: { kvchat: { owner: "x" } },
  });
  expect(stranger.usage.inputTokenDetails.cacheReadTokens).toBeLessThan(first.usage.inputTokens - 5);
});

test("streams reasoning, a tool loop and text", async () => {
  const { engine, watch, say } = await scriptedModel();
  say(`<think>\nLook.\n</think>\n\n${CALL}`, "It is cold.");
  const result = streamText({ model: kvchat(engine), prompt: "Weather?", tools, stopWhen: stepCountIs(3) });
  const types = [];
  for await (const { type } of result.fullStream) if (type !== types.at(-1)) types.push(type);
  expect(types.join(" ")).toMatch(
    /reasoning-start reasoning-delta reasoning-end tool-input-start tool-input-delta tool-input-end tool-call tool-result finish-step .*text-start text-delta text-end finish-step finish$/,
  );
  const [first, second] = await result.steps;
  expect([first.reasoningText.trim(), first.finishReason, second.text]).toEqual(["Look.", "tool-calls", "It is cold."]);
  expect(engine.tokenizer.decode(watch.draws.at(-1).tokens)).toContain('{"city":"Oslo","degrees":-3}');
  expect(second.usage.inputTokenDetails.cacheReadTokens).toBeGreaterThanOrEqual(first.usage.totalTokens);
});

test("gives structured output, alone and after tools", async () => {
  const output = Output.object({ schema: z.object({ cold: z.boolean() }) });
  expect((await generateText({ model: kvchat(await tinyEngine()), prompt: "Cold?", output })).output).toEqual({
    cold: expect.any(Boolean),
  });
  const { engine, say } = await scriptedModel();
  say(CALL, CALL.replace("weather", "final_answer").replace('"city": "Oslo"', '"cold": true'));
  expect(
    (await generateText({ model: kvchat(engine), prompt: "Cold?", tools, output, stopWhen: stepCountIs(3) })).output,
  ).toEqual({ cold: true });
});

test("abort ends the turn, and a broken image is refused", async () => {
  const { engine, watch } = await scriptedModel();
  const controller = new AbortController();
  watch.onBatch = () => watch.batches.length === 3 && controller.abort();
  const model = kvchat(engine, { logitBias: { 2048: -Infinity } });
  await expect(generateText({ model, prompt: "go", abortSignal: controller.signal })).rejects.toMatchObject({
    name: "AbortError",
  });
  await engine.idle();
  expect(engine.stats().usage.generatedTokens).toBeLessThan(5);
  const content = [{ type: "file", data: new Uint8Array(4), mediaType: "image/png" }];
  await expect(generateText({ model, messages: [{ role: "user", content }] })).rejects.toThrow("not an image");
});

test("a long history is an error that names `window`, which lets it go on", async () => {
  const engine = await tinyEngine({ contextSize: 128 });
  const messages = Array.from({ length: 41 }, (_, n) => ({ role: n % 2 ? "assistant" : "user", content: `text ${n}` }));
  const call = (settings) => generateText({ model: kvchat(engine, settings), messages, maxOutputTokens: 2 });
  await expect(call({})).rejects.toEqual(failsWith("CONTEXT_OVERFLOW", /`window` option/));
  expect((await call({ window: truncateHead() })).providerMetadata.kvchat.omittedMessages).toBeGreaterThan(30);
});

test("without a window, an engine that only estimates is left to judge what fits", async () => {
  const model = kvchat(scriptedEngine(["ok"], { contextSize: 8 }));
  expect((await generateText({ model, prompt: "word ".repeat(20) })).text).toBe("ok");
});
