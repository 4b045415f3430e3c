import { join } from "node:path";
import OpenAI from "openai";
import { expect, onTestFinished, test } from "vitest";
import { z } from "zod";
import { Conversation, memoryStore, tool } from "../../src";
import { openaiEngine } from "../../src/engines/openai";
import { resolveModel } from "../../src/models/resolve";
import { startServer } from "../../src/server/server";
import { failsWith } from "../support/engines";
import { startOnLoopback } from "../support/llama-server";
import { words } from "../support/random";
import { REAL_MODEL } from "../support/real-model";
import { CALL, scriptedModel } from "../support/scripted-model";
import { llamaCppModels } from "../support/vocabularies";

const llamaServer = process.env.KVCHAT_TEST_LLAMA_SERVER;
const remote = (url, options) =>
  openaiEngine(new OpenAI({ baseURL: `${url}/v1`, apiKey: "none", maxRetries: 0 }), { model: "m", ...options });

test.runIf(llamaServer)("drives a stored conversation, tools, a schema and a window on llama-server", async () => {
  const template = join(llamaCppModels, "templates/Qwen-Qwen2.5-7B-Instruct.jinja");
  const model = await resolveModel(REAL_MODEL, { onProgress() {} });
  const { url, child } = await startOnLoopback(llamaServer, [
    "-m",
    model,
    "-c",
    "512",
    "--chat-template-file",
    template,
  ]);
  onTestFinished(() => child.kill());
  const tokenize = (content) => fetch(`${url}/tokenize`, { method: "POST", body: JSON.stringify({ content }) });
  // llama-server closes a connection after a stream without saying so, and fetch may already have picked it again.
  const countTokens = async (content) =>
    (await (await tokenize(content).catch(() => tokenize(content))).json()).tokens.length;
  const engine = remote(url, { contextSize: 512, countTokens });
  const greedy = { temperature: 0, maxTokens: 30 };

  const location = { store: memoryStore(), id: "c1" };
  await (await Conversation.create(engine, { ...location, system: "Answer briefly." })).send(
    "My cat is called Biscuit.",
    greedy,
  );
  const chat = await Conversation.open(engine, location);
  expect(await chat.send("What is my cat called?", greedy)).toMatchObject({
    text: expect.stringContaining("Biscuit"),
    usage: { cachedTokens: expect.toSatisfy((n) => n > 20) },
  });
  expect(
    (await chat.send("Name the cat, as JSON.", { ...greedy, schema: z.object({ name: z.string() }) })).value,
  ).toEqual({ name: "Biscuit" });
  await chat.append([1, 2, 3, 4].map((seed) => ({ role: seed % 2 ? "user" : "assistant", content: words(130, seed) })));
  expect((await chat.send("Hello", { maxTokens: 1 })).window.left.length).toBeGreaterThan(5);

  const agent = new Conversation(engine, {
    tools: [tool({ name: "weather", parameters: z.object({ city: z.enum(["Oslo"]) }) })],
  });
  expect(
    (await agent.send("What is the weather in Oslo?", { ...greedy, maxTokens: 200, toolChoice: "required" }))
      .toolCalls[0].name,
  ).toBe("weather");
});

test("streams reasoning and calls, aborts, and names the endpoint's errors", async () => {
  const { engine: local, say } = await scriptedModel();
  const server = await startServer(local, {
    host: "127.0.0.1",
    port: 0,
    apiKeys: [],
    modelName: "m",
    store: memoryStore(),
  });
  const tools = [tool({ name: "weather", parameters: { type: "object" }, handler: ({ city }) => `${city} is cold` })];
  const chat = new Conversation(remote(server.url, { contextSize: 100_000 }), { tools });
  say(`<think>\nLook.\n</think>\n\n${CALL}`, "Cold.");
  expect(await chat.send("Weather?")).toMatchObject({
    text: "Cold.",
    reasoning: expect.stringContaining("Look."),
    steps: [{ cachedTokens: 0 }, {}],
  });
  expect(chat.messages[2].content).toBe("Oslo is cold");

  for await (const _ of chat.send("go", { reasoning: false, toolChoice: "none", logitBias: { 2048: -Infinity } }))
    break;
  expect(chat.messages.at(-1).stopReason).toBe("aborted");
  await expect(chat.send(words(5000, 1))).rejects.toEqual(failsWith("CONTEXT_OVERFLOW"));
  await expect(chat.send("go", { prefix: "x" })).rejects.toEqual(failsWith("UNSUPPORTED", /prefix/));
  await server.drain();
  await expect(chat.send("go")).rejects.toEqual(failsWith("REMOTE_FAILED"));
});

test("hidden reasoning takes no room in the window", async () => {
  const usage = { prompt_tokens: 20, completion_tokens: 3002 };
  const create = async () => [{ choices: [{ delta: { content: "Hello!" }, finish_reason: "stop" }], usage }];
  const chat = new Conversation(openaiEngine({ chat: { completions: { create } } }, { model: "m", contextSize: 8192 }));
  for (let turn = 0; turn < 6; turn++) {
    expect(await chat.send("hi")).toMatchObject({ usage: { generatedTokens: 3002 }, window: { left: [], omitted: 0 } });
  }
  expect(chat.messages[1].tokens).toBe(2);
});

test.each(["reasoning", "reasoning_content"])(
  "an endpoint that says %s gets it back under that name alone",
  async (field) => {
    const sent = [];
    const create = async ({ messages }) => {
      sent.push(messages);
      return [{ choices: [{ delta: { [field]: "Hm.", content: "Hello!" }, finish_reason: "stop" }] }];
    };
    const chat = new Conversation(
      openaiEngine({ chat: { completions: { create } } }, { model: "m", contextSize: 8192 }),
    );
    await chat.send("hi");
    await chat.send("hi");
    expect(sent[1][1]).toEqual({ role: "assistant", content: "Hello!", [field]: "Hm." });
  },
);
