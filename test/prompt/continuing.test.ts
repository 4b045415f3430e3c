import { expect, test } from "vitest";
import { tool } from "../../src";
import { complete } from "../../src/turn/whole-history/complete";
import { tinyEngine, watchDecodes } from "../support/engines";
import { CALL } from "../support/scripted-model";
import { model, serve } from "../support/serve";
import { modelFor, templateNamed, templates } from "../support/templates";

const END = 2048;
const weather = tool({ name: "weather", parameters: { type: "object", properties: { city: { type: "string" } } } });
const schema = { type: "object", properties: { x: { type: "string" } }, required: ["x"] };
const user = (content) => ({ role: "user", content });
const assistant = (content) => ({ role: "assistant", content });

async function continuing(source, texts, written, options = {}) {
  const engine = await tinyEngine({ contextSize: 4096 }, modelFor(source).options);
  const watch = watchDecodes();
  watch.force = [...engine.tokenizer.encode(written), END];
  const reply = await complete(engine, { messages: [user("Which?"), ...texts.map(assistant)], ...options });
  return { ...reply, prompt: engine.tokenizer.decode(watch.draws[0].tokens, true) };
}

test.each(templates)("a last assistant message is continued in $name", async ({ source }) => {
  const reply = await continuing(source, ["The colour is"], " blue.");
  expect(reply.prompt).toMatch(/Which\?.*The colour is$/s);
  expect([reply.text, reply.reasoning, reply.stopReason]).toEqual([" blue.", "", "end"]);
});

test.each([
  ["google-gemma-2-2b-it", '<tool_call>[{"name": "weather", "arguments": {"city": "Oslo"}}]</tool_call>'],
  ["Qwen-Qwen3-0.6B", CALL],
  ["Qwen-Qwen3-0.6B", "Use the <tool_call>\n tag"],
  ["Qwen-Qwen3-0.6B", "[".repeat(200)],
  ["Qwen-Qwen3-0.6B", "\n"],
])("a continued message is only text in %s", async (name, text) => {
  const reply = await continuing(templateNamed(name), [text], " so.", { tools: [weather] });
  expect([reply.text, reply.toolCalls, reply.stopReason]).toEqual([" so.", [], "end"]);
});

test("two last messages are continued as one", async () => {
  const { prompt } = await continuing(templateNamed("Qwen-Qwen3-0.6B"), ["One", "Two"], ".");
  expect(prompt).toMatch(/^[^.]*One\n\nTwo$/);
});

test.each([
  ["```json\n", '{"x": "b"}```', '{"x": "b"}', []],
  ['{"x": "', 'b"}', 'b"}', []],
  ['{"x": "', 'b"}', 'b"}', [weather]],
])("with a schema, the reply is the rest of the value after %j", async (start, written, rest, tools) => {
  const reply = await continuing(templateNamed("Qwen-Qwen3-0.6B"), [start], written, { schema, tools });
  expect([reply.text, reply.stopReason]).toEqual([rest, "end"]);
});

test("a stored response holds the continued message and its reply as one", async () => {
  const { engine, client, watch } = await serve();
  const options = { model, max_output_tokens: 4, temperature: 0 };
  const first = await client.responses.create({ ...options, input: [user("Which?"), assistant("The colour is")] });
  await client.responses.create({ ...options, previous_response_id: first.id, input: "Why?" });
  expect(first.output_text).not.toBe("");
  expect(engine.tokenizer.decode(watch.draws.at(-1).tokens, true)).toContain(`The colour is${first.output_text}`);
});
