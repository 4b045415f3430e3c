import { createOpenAI } from "@ai-sdk/openai";
import Anthropic from "@anthropic-ai/sdk";
import { betaZodTool } from "@anthropic-ai/sdk/helpers/beta/zod";
import * as agents from "@openai/agents";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { expect, test, vi } from "vitest";
import { z } from "zod";
import { words } from "../support/random";
import { model, serve } from "../support/serve";
import { ANSWER, CITIES, expectWarm, LOOP } from "../support/tool-loop";

agents.setTracingDisabled(true);

const system = words(300, 1);
const parameters = z.object({ city: z.string() });

async function setUp() {
  const server = await serve();
  server.say(...LOOP);
  const weather = vi.fn(async ({ city }) => `${city}: minus three`);
  const expectLoop = (text, steps) => {
    expect([text.trim(), weather.mock.calls.map(([{ city }]) => city)]).toEqual([ANSWER, CITIES]);
    expectWarm(steps);
  };
  return { ...server, weather, expectLoop };
}

test.each([false, true])(
  "the OpenAI Agents SDK's default agent finishes a warm tool loop (streaming: %s)",
  async (stream) => {
    const { client, say, weather, expectLoop } = await setUp();
    // Its default settings switch reasoning off.
    say(...LOOP.map((reply) => reply.split("</think>\n\n")[1]));
    const tools = [
      agents.tool({ name: "weather", description: "", parameters, execute: weather }),
      agents.webSearchTool(),
    ];
    const runner = new agents.Runner({
      modelProvider: new agents.OpenAIProvider({ openAIClient: client }),
      tracingDisabled: true,
    });
    const result = await runner.run(new agents.Agent({ name: "helper", instructions: system, tools }), "Weather?", {
      stream,
    });
    await result.completed;
    const steps = result.rawResponses.map(({ usage }) => ({
      prompt: usage.inputTokens,
      cached: usage.inputTokensDetails[0].cached_tokens,
    }));
    expectLoop(result.finalOutput, steps);
  },
);

test.each([
  ["default", "generateText", generateText],
  ["default", "streamText", streamText],
  ["chat", "streamText", streamText],
])("@ai-sdk/openai's %s model finishes a warm tool loop with %s", async (kind, _name, method) => {
  const { url, weather, expectLoop } = await setUp();
  const openai = createOpenAI({ baseURL: `${url}/v1`, apiKey: "none" });
  const result = await method({
    model: kind === "chat" ? openai.chat(model) : openai(model),
    system,
    prompt: "Weather?",
    tools: { weather: tool({ inputSchema: parameters, execute: weather }) },
    stopWhen: stepCountIs(9),
  });
  const steps = (await result.steps).map(({ usage }) => ({
    prompt: usage.inputTokens,
    cached: usage.inputTokenDetails.cacheReadTokens,
  }));
  expectLoop(await result.text, steps);
});

test.each([false, true])("Anthropic's tool runner finishes a warm tool loop (streaming: %s)", async (stream) => {
  const { url, weather, expectLoop } = await setUp();
  const runner = new Anthropic({ baseURL: url, apiKey: "none" }).beta.messages.toolRunner({
    model,
    system,
    stream,
    max_tokens: 16_000,
    thinking: { type: "enabled", budget_tokens: 1024 },
    messages: [{ role: "user", content: "Weather?" }],
    tools: [betaZodTool({ name: "weather", description: "", inputSchema: parameters, run: weather })],
  });
  const messages = [];
  for await (const step of runner) messages.push(stream ? await step.finalMessage() : step);
  expect(messages[0]).toMatchObject({
    stop_reason: "tool_use",
    content: [{ thinking: expect.stringContaining("look") }, { input: { city: "Oslo" } }],
  });
  const steps = messages.map(({ usage }) => ({
    prompt: usage.input_tokens + usage.cache_read_input_tokens,
    cached: usage.cache_read_input_tokens,
  }));
  expectLoop(messages.at(-1).content.at(-1).text, steps);
});
