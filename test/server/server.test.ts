import { spawn } from "node:child_process";
import { once } from "node:events";
import { request } from "node:http";
import OpenAI from "openai";
import { expect, onTestFinished, test, vi } from "vitest";
import { memoryStore } from "../../src";
import { startServer } from "../../src/server/server";
import { cli } from "../support/processes";
import { randomModel } from "../support/random-model";
import { CALL, scriptedModel } from "../support/scripted-model";

const model = "tiny";
const hello = [{ role: "user", content: "hello" }];
const endless = { model, messages: hello, logit_bias: { 2048: -100, 2049: -100 }, reasoning_effort: "none" };
const weather = { name: "weather", parameters: { type: "object", properties: { city: { type: "string" } } } };

async function serve(engineOptions = {}, apiKeys = []) {
  const scripted = await scriptedModel(engineOptions);
  const server = await startServer(scripted.engine, {
    host: "127.0.0.1",
    port: 0,
    apiKeys,
    modelName: model,
    store: memoryStore(),
  });
  onTestFinished(() => server.drain());
  const clientFor = (apiKey) => new OpenAI({ baseURL: `${server.url}/v1`, apiKey, maxRetries: 0 });
  return { ...scripted, url: server.url, client: clientFor("none"), clientFor };
}

test("chat completions reuse the cache, and report it here and in the metrics", async () => {
  const { client, say, url } = await serve({ chatTemplate: "chatml" });
  expect((await client.models.list()).data).toMatchObject([{ id: model }]);
  say([..."the other people"]);
  const first = await client.chat.completions.create({ model, messages: hello, n: 1, user: "x", stop: null });
  expect(first.choices).toMatchObject([
    { message: { role: "assistant", content: "the other people" }, finish_reason: "stop" },
  ]);
  const messages = [...hello, first.choices[0].message, ...hello];
  const { usage, choices } = await client.chat.completions.create({
    ...endless,
    messages,
    max_tokens: 2,
    logprobs: true,
    top_logprobs: 2,
  });
  expect(usage.prompt_tokens_details.cached_tokens).toBeGreaterThanOrEqual(first.usage.total_tokens);
  expect(choices[0]).toMatchObject({
    finish_reason: "length",
    logprobs: { content: [{ top_logprobs: [{}, {}] }, {}] },
  });
  expect(await (await fetch(`${url}/metrics`)).text()).toMatch(
    /cache_hits_total\{tier="live"\} 1\n.*queued_requests 0\n.*first_token_seconds_count 2\n/s,
  );
});

test("streams reasoning, calls and usage, and honours response_format", async () => {
  const { client, say } = await serve();
  say(`<think>\nLook.\n</think>\n\nOne moment.\n${CALL}\n${CALL}`);
  const tools = [{ type: "function", function: weather }];
  const final = await client.chat.completions
    .stream({ model, messages: hello, tools, stream_options: { include_usage: true } })
    .finalChatCompletion();
  const [{ message, finish_reason }] = final.choices;
  expect([message.content.trim(), finish_reason, final.usage.completion_tokens > 20]).toEqual([
    "One moment.",
    "tool_calls",
    true,
  ]);
  expect(message.tool_calls.map((call) => JSON.parse(call.function.arguments))).toEqual([
    { city: "Oslo" },
    { city: "Oslo" },
  ]);

  const schema = {
    type: "object",
    properties: { ok: { type: "boolean" } },
    required: ["ok"],
    additionalProperties: false,
  };
  const response_format = { type: "json_schema", json_schema: { name: "r", schema } };
  const { choices } = await client.chat.completions.create({
    model,
    messages: hello,
    response_format,
    reasoning_effort: "none",
  });
  expect(JSON.parse(choices[0].message.content)).toEqual({ ok: expect.any(Boolean) });
});

test("responses chain by id, through a tool call, and belong to their key", async () => {
  const { clientFor, say, watch, engine } = await serve({}, ["key-a", "key-b"]);
  const [alice, bob] = ["key-a", "key-b"].map(clientFor);
  const common = { model, instructions: "Be brief.", tools: [{ type: "function", ...weather }] };
  say(`<think>\nLook.\n</think>\n\n${CALL}`, "It is cold.");
  const first = await alice.responses.stream({ ...common, input: "Weather?" }).finalResponse();
  expect(first.output).toMatchObject([{ type: "reasoning" }, { type: "function_call", name: "weather" }]);
  const result = { type: "function_call_output", call_id: first.output[1].call_id, output: "minus three" };
  const second = await alice.responses.create({ ...common, previous_response_id: first.id, input: [result] });
  expect(second).toMatchObject({ output_text: "It is cold.", status: "completed" });
  expect(second.usage.input_tokens_details.cached_tokens).toBeGreaterThanOrEqual(first.usage.total_tokens);
  const prompt = watch.draws.at(-1).tokens;

  say("It is cold.");
  await alice.responses.create({
    ...common,
    store: false,
    input: [{ role: "user", content: "Weather?" }, ...first.output, result],
  });
  expect(engine.tokenizer.decode(watch.draws.at(-1).tokens)).toBe(engine.tokenizer.decode(prompt));
  expect((await alice.responses.retrieve(second.id)).output).toEqual(second.output);
  await expect(bob.responses.create({ model, previous_response_id: first.id, input: "x" })).rejects.toMatchObject({
    status: 404,
  });
  await alice.responses.delete(first.id);
  await expect(alice.responses.retrieve(first.id)).rejects.toMatchObject({ status: 404 });
  await expect(clientFor("wrong").models.list()).rejects.toMatchObject({ status: 401, code: "invalid_api_key" });
  const cut = await bob.responses.create({ ...common, input: "Weather?", max_output_tokens: 1 });
  expect(cut.usage.input_tokens - cut.usage.input_tokens_details.cached_tokens).toBeGreaterThan(5);
});

test("bad requests get OpenAI's errors, streamed or not", async () => {
  const { client, url } = await serve();
  const cases = [
    [{ n: 2 }, { status: 400, param: "n" }],
    [{ audio: {} }, { status: 400, code: "unsupported_parameter", param: "audio" }],
    [{ temperature: "hot" }, { status: 400, message: expect.stringContaining("temperature") }],
    [{ messages: [] }, { status: 400 }],
    [
      { messages: [{ role: "user", content: "word ".repeat(5000) }], stream: true },
      { status: 400, code: "context_length_exceeded" },
    ],
    [{ messages: [{ role: "user", content: "x".repeat(5e6) }] }, { status: 413 }],
  ];
  for (const [fields, error] of cases)
    await expect(client.chat.completions.create({ model, messages: hello, ...fields })).rejects.toMatchObject(error);
  const broken = await fetch(`${url}/v1/chat/completions`, { method: "POST", body: "{" });
  expect([broken.status, await broken.json()]).toMatchObject([400, { error: { type: "invalid_request_error" } }]);
  expect((await fetch(`${url}/v1/nothing`)).status).toBe(404);
});

test("on loopback, a foreign Host or Origin is refused", async () => {
  const { url } = await serve();
  const status = async (headers) =>
    (await once(request(`${url}/health`, { headers }).end(), "response"))[0].resume().statusCode;
  const headers = [
    {},
    { origin: "http://localhost:3000" },
    { host: "localhost.example" },
    { origin: "https://example.com" },
    { origin: "null" },
  ];
  expect(await Promise.all(headers.map(status))).toEqual([200, 200, 403, 403, 403]);
});

test("a full queue is 429, a disconnect frees the place, and a reader that stalls holds up no one", async () => {
  const { client, engine } = await serve({ parallel: 1, maxQueue: 0, contextSize: 30_000 });
  const stream = await client.chat.completions.create({ ...endless, stream: true });
  await expect(client.chat.completions.create(endless)).rejects.toMatchObject({ status: 429, code: "queue_full" });
  stream.controller.abort();
  await vi.waitFor(() => expect(engine.stats().active).toBe(0));
  const unread = await client.chat.completions.create({ ...endless, stream: true, max_tokens: 3000 });
  await engine.idle();
  expect((await client.chat.completions.create({ ...endless, max_tokens: 1 })).usage.completion_tokens).toBe(1);
  unread.controller.abort();
});

test("SIGTERM lets replies finish, then exits", async () => {
  const child = spawn(process.execPath, [
    cli,
    "serve",
    "--model",
    await randomModel({ wholeWords: true }),
    "--port",
    "0",
  ]);
  onTestFinished(() => child.kill("SIGKILL"));
  const exit = once(child, "exit");
  const [baseURL] = /http:\S+/.exec((await once(child.stdout, "data"))[0]);
  const stream = await new OpenAI({ baseURL, apiKey: "none" }).chat.completions.create({
    ...endless,
    stream: true,
    max_tokens: 2000,
  });
  child.kill("SIGTERM");
  const reasons = [];
  for await (const { choices } of stream) reasons.push(choices[0].finish_reason);
  expect([reasons.length, reasons.at(-1), await exit]).toEqual([2001, "length", [0, null]]);
});
