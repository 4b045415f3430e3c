import Anthropic from "@anthropic-ai/sdk";
import { expect, test } from "vitest";
import { words } from "../support/random";
import { model, serve } from "../support/serve";

const messages = [{ role: "user", content: words(40, 2) }];
const ask = { model, messages, max_tokens: 2 };

async function setUp(options = {}, keys = []) {
  const server = await serve(options, keys);
  const clientFor = (apiKey) => new Anthropic({ baseURL: server.url, apiKey, maxRetries: 0 });
  return { ...server, clientFor, client: clientFor(keys[0] ?? "none") };
}

test("a billing header is dropped, so the prompt stays cached, and count_tokens agrees with usage", async () => {
  const { client, watch, engine } = await setUp();
  const systemWith = (mark) => [
    { type: "text", text: `x-anthropic-billing-header: cc_version=2; cch=${mark};` },
    { type: "text", text: words(100, 1), cache_control: { type: "ephemeral" } },
  ];
  const first = await client.messages.create({ ...ask, system: systemWith("a1") });
  const second = await client.messages.create({ ...ask, system: systemWith("b2") });
  expect(engine.tokenizer.decode(watch.draws[0].tokens)).not.toContain("billing");
  expect(second.usage).toMatchObject({ input_tokens: 1, cache_read_input_tokens: first.usage.input_tokens - 1 });
  expect(await client.messages.countTokens({ model, messages, system: systemWith("c3") })).toEqual({
    input_tokens: first.usage.input_tokens,
  });
});

test("metadata.user_id keeps one key's users apart", async () => {
  const { client } = await setUp({}, ["key"]);
  const cachedFor = async (user_id) =>
    (await client.messages.create({ ...ask, metadata: { user_id } })).usage.cache_read_input_tokens;
  expect([await cachedFor("a"), await cachedFor("b"), await cachedFor("a")].map((count) => count > 30)).toEqual([
    false,
    false,
    true,
  ]);
});

test("says why a reply ended, continues a last reply, and holds one to a schema or a tool", async () => {
  const { client, say } = await setUp();
  say("one two three");
  const stopped = await client.messages
    .stream({ ...ask, max_tokens: 20, stop_sequences: ["x", " two"] })
    .finalMessage();
  expect(stopped).toMatchObject({ content: [{ text: "one" }], stop_reason: "stop_sequence", stop_sequence: " two" });
  say();
  const format = { type: "json_schema", schema: { type: "array", items: { const: 7 }, minItems: 2, maxItems: 2 } };
  const continued = await client.messages.create({
    model,
    max_tokens: 99,
    messages: [...messages, { role: "assistant", content: "[7," }],
    output_config: { format },
  });
  expect([continued.content[0].text.replace(/\s/g, ""), continued.stop_reason]).toEqual(["7]", "end_turn"]);
  const tools = [
    { name: "f", input_schema: { type: "object", properties: { a: { const: 1 } }, required: ["a"] } },
    { type: "web_search_20250305", name: "web_search" },
  ];
  const called = await client.messages.create({
    ...ask,
    max_tokens: 200,
    tools,
    tool_choice: { type: "any", disable_parallel_tool_use: true },
  });
  expect(called.content.filter(({ text }) => text?.trim() !== "")).toMatchObject([
    { type: "tool_use", name: "f", input: { a: 1 } },
  ]);
  expect((await client.messages.create({ ...ask, tools, tool_choice: { type: "any" } })).stop_reason).toBe(
    "max_tokens",
  );
});

test("errors have Anthropic's shape and names", async () => {
  const { client, clientFor } = await setUp({ contextSize: 256 }, ["key"]);
  const errorOf = (status, type, message) => ({
    status,
    error: { type: "error", error: { type, message: expect.stringMatching(message) } },
  });
  await expect(clientFor("wrong").messages.create(ask)).rejects.toMatchObject(
    errorOf(401, "authentication_error", /x-api-key/),
  );
  const image = { type: "image", source: { type: "base64", media_type: "image/png", data: "" } };
  for (const [fields, message] of [
    [{ stop_sequences: [1] }, /stop_sequences/],
    [{ messages: [{ role: "user", content: [{ type: "text" }] }] }, /messages\[0\].content\[0\].text is required/],
    [{ messages: [{ role: "user", content: [image] }] }, /not an image/],
    [{ system: words(400, 1), stream: true }, /^prompt is too long/],
  ])
    await expect(client.messages.create({ ...ask, ...fields })).rejects.toMatchObject(
      errorOf(400, "invalid_request_error", message),
    );
});

test("max_tokens: 0 fills the cache and answers nothing", async () => {
  const { client } = await setUp();
  const warmed = await client.messages.create({ ...ask, max_tokens: 0 });
  expect(warmed.content).toEqual([]);
  expect((await client.messages.create(ask)).usage.input_tokens).toBe(1);
});

test("the model sees a document's title, and that a call has failed", async () => {
  const { client, engine, watch } = await setUp();
  const document = { type: "document", title: "Tariffs", source: { type: "text", data: "Ten a month" } };
  const history = [
    { role: "user", content: [document] },
    { role: "assistant", content: [{ type: "tool_use", id: "a", name: "look", input: {} }] },
    { role: "user", content: [{ type: "tool_result", tool_use_id: "a", content: "gone", status: "failed" }] },
  ];
  await client.messages.create({ ...ask, messages: history });
  expect(engine.tokenizer.decode(watch.draws[0].tokens)).toMatch(/Tariffs\nTen a month.*Error: gone/s);
});
