import { expect, onTestFinished, test, vi } from "vitest";
import { defer } from "../../src/core/lifetime";
import { Context } from "../../src/llama";
import { words } from "../support/random";
import { CALL } from "../support/scripted-model";
import { model, serve } from "../support/serve";
import { callOf } from "../support/tool-loop";

const messages = [{ role: "user", content: "Hello" }];
const weather = { name: "weather", parameters: { type: "object", properties: { city: { type: "string" } } } };
const endless = { logit_bias: { 2048: -100, 2049: -100 } };

async function collect(stream) {
  const chunks = [];
  for await (const chunk of await stream) chunks.push(chunk);
  return chunks;
}

test("hints, unknown fields and hosted tools are ignored, and each name is logged once", async () => {
  const lines = [];
  const { client, say } = await serve({}, [], { log: (line) => lines.push(line) });
  for (let round = 0; round < 2; round++) {
    say("Hi", "Hi");
    const hints = {
      cache_prompt: true,
      keep_alive: "5m",
      max_tokens: -1,
      top_k: -1,
      seed: -1,
      audio: null,
      "a\u001b[2J\nb": 1,
    };
    expect((await client.chat.completions.create({ model, messages, ...hints })).choices[0].message.content).toBe("Hi");
    const input = [{ type: "web_search_call", id: "ws_1" }, ...messages];
    const more = {
      client_metadata: {},
      include: ["reasoning.encrypted_content"],
      text: { verbosity: "low" },
      tools: [{ type: "web_search" }],
    };
    expect((await client.responses.create({ model, input, ...more })).output_text).toBe("Hi");
  }
  expect(lines.flatMap((line) => /^Ignoring (\S+),/.exec(line)?.[1] ?? [])).toEqual(
    "cache_prompt keep_alive a?[2J?b client_metadata text.verbosity include[].reasoning.encrypted_content input[].web_search_call tools[].web_search".split(
      " ",
    ),
  );
});

test.each([
  ["chat/completions", { messages, max_tokens: 0 }, "max_tokens", /for max_tokens but received 0/],
  ["chat/completions", { messages, top_p: 2 }, "top_p", /from 0 to 1 for top_p/],
  ["chat/completions", { messages, stream: "yes" }, "stream", /boolean for stream/],
  ["chat/completions", { messages, tools: [{ type: "function", function: {} }] }, "tools[0].name", /required/],
  ["chat/completions", { messages, modalities: ["text", "audio"] }, "modalities", /does not support/],
  ["responses", { input: "x", max_output_tokens: 1.5 }, "max_output_tokens", /integer/],
  ["responses", { input: "x", reasoning: { effort: "lots" } }, "reasoning.effort", /"minimal"/],
  ["responses", { input: "x", background: true }, "background", /does not support/],
  ["responses", { input: "x", tool_choice: { type: "web_search" } }, "tool_choice", /cannot run web_search/],
  ["completions", { prompt: "x", suffix: "y" }, "suffix", /does not support/],
  ["completions", {}, "prompt", /prompt/],
  ["chat/completions", { messages, tools: [{ type: "custom", custom: { name: "a" } }] }, "tools[0].custom", /support/],
  ["chat/completions", { messages, response_format: { type: "json_schema" } }, "response_format", /no schema/],
  ["chat/completions", { messages, tool_choice: "required" }, null, /for tool_choice/],
  ["chat/completions", { messages: [{ role: "user", content: [{ type: { toString: 1 } }] }] }, null, /messages\[0\]/],
  ["responses", { input: [...messages, { type: "shell_call_output" }] }, "input", /shell_call_output/],
])("%s refuses %j by the client's own name", async (path, body, param, message) => {
  const response = await fetch(`${(await serve()).url}/v1/${path}`, { method: "POST", body: JSON.stringify(body) });
  expect([response.status, await response.json()]).toMatchObject([
    400,
    { error: { param, message: expect.stringMatching(message) } },
  ]);
});

test("n replies differ, and come from one evaluation of the prompt", async () => {
  const { client, engine } = await serve();
  const request = {
    model,
    messages: [{ role: "user", content: words(300, 1) }],
    n: 6,
    seed: 1,
    max_tokens: 8,
    ...endless,
  };
  const { choices, usage } = await client.chat.completions.create(request);
  expect(new Set(choices.map(({ message }) => message.content)).size).toBe(6);
  expect(usage).toMatchObject({ completion_tokens: 48, prompt_tokens_details: { cached_tokens: 0 } });
  expect(engine.stats().usage.evaluatedTokens).toBe(usage.prompt_tokens + 5);
  const streamed = await client.chat.completions.stream(request).finalChatCompletion();
  expect(streamed.choices.map(({ index, finish_reason }) => [index, finish_reason])).toEqual(
    choices.map((_, index) => [index, "length"]),
  );
});

test("arguments stream in pieces, logprobs come with their text, and a call that is cut off is never finished", async () => {
  const { client, say } = await serve();
  const long = callOf("weather", { city: words(400, 1) });
  say(long);
  const tools = [{ type: "function", function: weather }];
  const deltas = (await collect(client.chat.completions.create({ model, messages, tools, stream: true }))).flatMap(
    ({ choices }) => choices[0].delta.tool_calls ?? [],
  );
  expect(deltas.length).toBeGreaterThan(2);
  expect(JSON.parse(deltas.map((delta) => delta.function.arguments).join(""))).toEqual({ city: words(400, 1) });

  say(long);
  const events = await collect(
    client.responses.create({ model, input: "x", tools, stream: true, max_output_tokens: 300 }),
  );
  expect(events.filter(({ type }) => type === "response.output_item.done").map(({ item }) => item.type)).toEqual([
    "reasoning",
  ]);
  expect(events.at(-1).response).toMatchObject({
    status: "incomplete",
    output: [{}],
    usage: { output_tokens_details: { reasoning_tokens: expect.toSatisfy((count) => count > 2) } },
  });

  const plain = await serve({ chatTemplate: "chatml" });
  plain.say("the other people");
  const chunks = await collect(plain.client.chat.completions.create({ model, messages, logprobs: true, stream: true }));
  const pairs = chunks
    .slice(1, -1)
    .map(({ choices: [{ delta, logprobs }] }) => [delta.content, logprobs.content.map(({ token }) => token).join("")]);
  expect(pairs).toEqual(["the", " other", " people"].map((text) => [text, text]));
});

test("custom tools and namespaces come back as the client declared them", async () => {
  const { client, say, engine, watch } = await serve();
  const tools = [
    { type: "custom", name: "patch", format: { type: "grammar", syntax: "lark", definition: "start: LINE+" } },
    { type: "namespace", name: "sky", description: "", tools: [{ type: "function", ...weather }] },
  ];
  say(`${callOf("patch", { input: "a\nb" })}\n${CALL.replace("weather", "sky__weather")}`, "Done");
  const { output } = await client.responses
    .stream({ model, input: [{ type: "additional_tools", tools }, ...messages] })
    .finalResponse();
  expect(output.slice(1)).toMatchObject([
    { type: "custom_tool_call", name: "patch", input: "a\nb" },
    { type: "function_call", namespace: "sky", name: "weather" },
  ]);
  const results = output.slice(1).map(({ type, call_id }) => ({ type: `${type}_output`, call_id, output: "ok" }));
  await client.responses.create({ model, tools, input: [...messages, { id: output[1].id }, output[2], ...results] });
  expect(engine.tokenizer.decode(watch.draws.at(-1).tokens, true)).toMatch(
    /start: LINE.*"input": ?"a\\nb".*"sky__weather", "arguments"/s,
  );
  await expect(
    client.responses.create({ model, input: [{ type: "item_reference", id: "msg_0_0" }] }),
  ).rejects.toMatchObject({ status: 404 });
});

test.each([
  ["chat/completions", { messages }, /^: keep-alive\n\n$/],
  ["responses", { input: "x" }, /response.created.*keep-alive.*response.in_progress/s],
  ["messages", { messages }, /message_start.*event: ping/s],
])("%s sends its headers before anything is evaluated, and keep-alives until it is", async (path, body, expected) => {
  const { url } = await serve();
  const [held, decode] = [defer(), vi.mocked(Context.prototype.decode).getMockImplementation()];
  vi.mocked(Context.prototype.decode).mockImplementation(function (runs) {
    return held.promise.then(() => decode.call(this, runs));
  });
  vi.useFakeTimers({ toFake: ["setInterval", "clearInterval"] });
  onTestFinished(() => void vi.useRealTimers());
  const response = await fetch(`${url}/v1/${path}`, {
    method: "POST",
    body: JSON.stringify({ ...body, stream: true }),
  });
  vi.advanceTimersByTime(5000);
  let text = "";
  for await (const piece of response.body.pipeThrough(new TextDecoderStream())) {
    text += piece;
    if (expected.test(text)) break;
  }
  held.resolve();
  vi.useRealTimers();
  expect([response.status, text]).toEqual([200, expect.stringMatching(expected)]);
});

test("the log says where a prompt parted from the cache, and has none of its text", async () => {
  const lines = [];
  const { client } = await serve({}, [], { log: (line) => lines.push(line) });
  const send = (time, ...rest) =>
    client.chat.completions.create({
      model,
      max_tokens: 2,
      messages: [{ role: "system", content: `${words(50, 1)} ${time} ${words(50, 2)}` }, ...messages, ...rest],
    });
  await send("noon");
  const { choices, usage } = await send("dusk");
  await send("dusk", choices[0].message, ...messages);
  await vi.waitFor(() => expect(lines).toHaveLength(3));
  const reused = usage.prompt_tokens_details.cached_tokens;
  expect(reused).toBeGreaterThan(49);
  expect(lines[1].replace(/\d+ ms/, "N ms")).toBe(
    `POST /v1/chat/completions 200 in N ms; ${reused} tokens reused, ${usage.prompt_tokens - reused} evaluated, 2 generated; parted from the cache at token ${reused}, in the system prompt or tools`,
  );
  expect(lines[2]).not.toContain("parted");
});

test("plain completions take texts and tokens, stream, and stay warm", async () => {
  const { client, engine, say } = await serve();
  const prompt = words(50, 1);
  say(" the end");
  const first = await client.completions.create({ model, prompt, logprobs: 1 });
  expect(first.choices).toMatchObject([
    { text: " the end", finish_reason: "stop", logprobs: { tokens: [" the", " end"], text_offset: [0, 4] } },
  ]);
  const tokens = [...engine.tokenizer.encode(prompt)];
  const many = await client.completions.create({ model, prompt: [tokens, [500]], n: 2, max_tokens: 1, ...endless });
  expect([many.choices.length, many.usage.prompt_tokens, many.usage.prompt_tokens_details.cached_tokens]).toEqual([
    4,
    tokens.length + 1,
    tokens.length - 1,
  ]);
  say(" the end");
  const chunks = await collect(client.completions.create({ model, prompt: "Say", echo: true, stream: true }));
  expect(chunks.map(({ choices }) => choices[0].text).join("")).toBe("Say the end");
});
