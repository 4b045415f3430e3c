import { expect, test } from "vitest";
import { CALL } from "../support/scripted-model";
import { model, serve } from "../support/serve";

const messages = [{ role: "user", content: "Hello" }];
const weather = { type: "function", name: "weather", parameters: { type: "object", properties: { city: {} } } };

async function setUp() {
  const server = await serve();
  const lastPrompt = () => server.engine.tokenizer.decode(server.watch.draws.at(-1).tokens);
  return { ...server, lastPrompt };
}

test("tools that came as an input item last along the chain", async () => {
  const { client, say, lastPrompt } = await setUp();
  say(CALL, "Cold");
  const first = await client.responses.create({
    model,
    input: [{ type: "additional_tools", tools: [weather] }, ...messages],
  });
  const result = { type: "function_call_output", call_id: first.output[0].call_id, output: "-3" };
  const second = await client.responses.create({ model, previous_response_id: first.id, input: [result] });
  expect(lastPrompt()).toContain("<tools>");
  expect(second.usage.input_tokens_details.cached_tokens).toBeGreaterThan(first.usage.input_tokens - 4);
});

test("text between a call and its result does not part them", async () => {
  const { client, say, lastPrompt } = await setUp();
  say("Cold");
  const input = [
    ...messages,
    { role: "assistant", content: "Looking." },
    { type: "function_call", call_id: "a", name: "weather", arguments: { city: "Oslo" } },
    { role: "assistant", content: "Soon." },
    { type: "function_call_output", call_id: "a", output: "-3" },
  ];
  await client.responses.create({ model, input, tools: [weather], user: 42 });
  expect(lastPrompt()).toMatch(/Looking.\nSoon.*Oslo.*<tool_response>\n-3/s);
  expect(lastPrompt()).not.toContain("not answered");
});

test("a reply and the response that continued it are one message from then on", async () => {
  const { client, say, lastPrompt } = await setUp();
  say("the other", " people", "Fine");
  const first = await client.responses.create({ model, input: "Hello" });
  const second = await client.responses.create({ model, previous_response_id: first.id });
  await client.responses.create({ model, previous_response_id: second.id, input: "More" });
  expect(lastPrompt()).toContain("the other people");
  await expect(client.responses.retrieve(first.id, { stream: true })).rejects.toThrow(/comes whole/);
});

test("a refusal is read as text", async () => {
  const { client, say, lastPrompt } = await setUp();
  say("Fine");
  const refusal = { role: "assistant", content: [{ type: "refusal", refusal: "I would rather not." }] };
  await client.chat.completions.create({ model, messages: [...messages, refusal, ...messages] });
  expect(lastPrompt()).toContain("I would rather not.");
});

test("the SDK's stream adds up to the same logprobs as a whole answer", async () => {
  const { client } = await setUp();
  const request = { model, messages, logprobs: true, max_tokens: 3, temperature: 0 };
  const tokensOf = ({ choices }) => choices[0].logprobs.content.map(({ token }) => token);
  const streamed = await client.chat.completions.stream(request).finalChatCompletion();
  expect(tokensOf(streamed)).toEqual(tokensOf(await client.chat.completions.create(request)));
});

test.each([
  [{ enum: ["a", "b"] }, /^"[ab]"$/],
  [
    { type: "array", items: { $ref: "#/$defs/one" }, minItems: 1, maxItems: 1, $defs: { one: { const: 7 } } },
    /^\[\s*7\s*]$/,
  ],
])("with tools, an answer may be %j, which is no object", async (schema, expected) => {
  const { client } = await setUp();
  const request = {
    model,
    messages,
    tools: [{ ...weather, parameters: { type: "object", additionalProperties: false } }],
    response_format: { type: "json_schema", json_schema: { schema } },
    reasoning_effort: "none",
    parallel_tool_calls: false,
    n: 16,
    seed: 20,
    temperature: 2,
  };
  const answers = (await client.chat.completions.create(request)).choices.flatMap(
    ({ message }) => message.content ?? [],
  );
  expect(answers.length).toBeGreaterThan(0);
  for (const answer of answers) expect(answer).toMatch(expected);
});
