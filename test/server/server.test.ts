import { spawn } from "node:child_process";
import { once } from "node:events";
import { request } from "node:http";
import OpenAI from "openai";
import { expect, onTestFinished, test, vi } from "vitest";
import { memoryStore, truncateHead } from "../../src";
import { cli } from "../support/processes";
import { words } from "../support/random";
import { randomModel } from "../support/random-model";
import { CALL } from "../support/scripted-model";
import { model, serve } from "../support/serve";

const hello = [{ role: "user", content: "hello" }];
const endless = { model, messages: hello, logit_bias: { 2048: -100, 2049: -100 }, reasoning_effort: "none" };
const weather = { name: "weather", parameters: { type: "object", properties: { city: { type: "string" } } } };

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
    user: "x",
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
    [{ n: 0 }, { status: 400, param: "n" }],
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

const small = { chatTemplate: "chatml", contextSize: 512 };
const long = Array.from({ length: 41 }, (_, n) => ({ role: n % 2 ? "assistant" : "user", content: words(20, n) }));

test("a history past the window is refused with the code that agents look for, and the way out", async () => {
  const { client, url } = await serve(small);
  const overflow = (advice) => ({ code: "context_length_exceeded", message: expect.stringMatching(advice) });
  await expect(client.chat.completions.create({ model, messages: long })).rejects.toMatchObject({
    status: 400,
    ...overflow(/maximum context length is 512 tokens.*--window truncate/),
  });
  await expect(client.responses.create({ model, input: long })).rejects.toMatchObject(overflow(/truncation: "auto"/));
  await expect(client.responses.stream({ model, input: long }).finalResponse()).rejects.toMatchObject(overflow(/auto/));
  const body = JSON.stringify({ input: long, stream: true });
  const events = (await (await fetch(`${url}/v1/responses`, { method: "POST", body })).text()).match(/(?<=data: ).*/g);
  expect(JSON.parse(events.at(-1))).toMatchObject({ type: "response.failed", response: { error: overflow(/auto/) } });
});

test("with a window policy it goes on, says what it left out, and heeds truncation: disabled", async () => {
  const { client } = await serve(small, [], { window: truncateHead() });
  const request = { ...endless, messages: long, max_tokens: 3 };
  const { omitted_messages: omitted, choices } = await client.chat.completions.create(request);
  expect(omitted).toBeGreaterThan(20);
  const messages = [...long, choices[0].message, ...hello];
  const chunks = [];
  const streamed = { ...request, messages, stream: true, stream_options: { include_usage: true } };
  for await (const chunk of await client.chat.completions.create(streamed)) chunks.push(chunk);
  const { prompt_tokens, prompt_tokens_details } = chunks.at(-1).usage;
  expect([chunks.at(-2).omitted_messages, prompt_tokens - prompt_tokens_details.cached_tokens < 20]).toEqual([
    omitted,
    true,
  ]);
  expect((await client.responses.create({ model, input: long, max_output_tokens: 1 })).truncation).toBe("auto");
  await expect(client.responses.create({ model, input: long, truncation: "disabled" })).rejects.toMatchObject({
    status: 400,
  });
});

test("a chain of responses passes the window warm, branches, stores no copies, and is deleted whole", async () => {
  const store = memoryStore();
  const append = vi.spyOn(store, "append");
  const { client, engine, watch } = await serve(small, [], { store });
  const chain = [];
  const next = (previous, input) =>
    client.responses.create({
      model,
      input,
      previous_response_id: previous?.id,
      truncation: "auto",
      max_output_tokens: 4,
    });
  for (let turn = 0; turn < 60; turn++) {
    chain.push(await next(chain.at(-1), `#${turn}# ${words(15, turn)}`));
    await engine.idle();
  }
  for (const { usage } of chain.slice(1))
    expect(usage.input_tokens - usage.input_tokens_details.cached_tokens).toBeLessThan(40);
  expect(chain.at(-1).omitted_messages).toBeGreaterThan(90);
  const written = JSON.stringify(append.mock.calls);
  expect([30, 45].map((turn) => written.split(`#${turn}#`).length - 1)).toEqual([1, 1]);

  const marks = () => engine.tokenizer.decode(watch.draws.at(-1).tokens).match(/#\w+#/g).slice(-3);
  await next(await next(chain[40], "#branch#"), "#leaf#");
  expect(marks()).toEqual(["#40#", "#branch#", "#leaf#"]);
  await next(chain.at(-1), "#trunk#");
  expect(marks()).toEqual(["#58#", "#59#", "#trunk#"]);
  await Promise.all([1, 2, 3].map(() => next(chain.at(-1), "again")));
  expect(JSON.stringify(append.mock.calls).split("#30#")).toHaveLength(2);

  const ids = async () => (await store.list({ limit: 1000 })).conversations.map(({ id }) => id);
  await Promise.all((await ids()).filter((id) => id.startsWith("resp_")).map((id) => client.responses.delete(id)));
  expect(await ids()).toEqual([]);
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

// Windows has no signal that a process can answer.
test.runIf(process.platform !== "win32")("SIGTERM lets replies finish, then exits", async () => {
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
  expect([reasons.length, reasons.at(-1), await exit]).toEqual([2002, "length", [0, null]]);
});
