import { generateText, jsonSchema, Output } from "ai";
import { expect, test, vi } from "vitest";
import { z } from "zod";
import { Conversation, tool } from "../../../src";
import { kvchat } from "../../../src/adapters/ai-sdk";
import { ChatKvchat } from "../../../src/adapters/langchain";
import { scriptedEngine } from "../../../src/testing";
import { failsWith, tinyEngine } from "../../support/engines";
import { model, serve } from "../../support/serve";

const objectOf = (a) => ({ type: "object", properties: { a }, required: ["a"], additionalProperties: false });
const messages = [{ role: "user", content: "go" }];

test.each([
  ["maximum", { type: "number", minimum: 0, maximum: 1 }, 85],
  ["pattern", { type: "string", pattern: "^\\d{5}$" }, "string"],
  ["format", { type: "string", format: "date" }, "soon"],
  ["multipleOf", { type: "integer", multipleOf: 5 }, 7],
  ["oneOf", { oneOf: [{ type: "integer" }, { type: "number" }] }, 7],
  ["minimum", { allOf: [{ type: "integer" }, { minimum: 9 }] }, 7],
])("a reply that breaks %s is an error that says so, through every interface", async (keyword, part, value) => {
  const [schema, text] = [objectOf(part), JSON.stringify({ a: value })];
  const engine = scriptedEngine([text, text, text, { toolCalls: [{ name: "final_answer", arguments: { a: value } }] }]);
  const failure = failsWith("INVALID_OUTPUT", new RegExp(`#/a breaks ${keyword}`));
  await expect(new Conversation(engine).send("go", { schema })).rejects.toEqual(failure);
  await expect(
    generateText({ model: kvchat(engine), messages, output: Output.object({ schema: jsonSchema(schema) }) }),
  ).rejects.toEqual(failure);
  const chatModel = new ChatKvchat({ engine });
  await expect(chatModel.withStructuredOutput(schema).invoke("go")).rejects.toEqual(failure);
  await expect(
    chatModel.invoke("go", { schema, tools: [{ type: "function", function: { name: "f" } }] }),
  ).rejects.toEqual(failure);

  const { client, say } = await serve({ chatTemplate: "chatml" });
  for (const format of [
    { type: "json_schema", json_schema: { name: "r", strict: true, schema } },
    { type: "json_object", schema },
  ]) {
    say(text);
    await expect(client.chat.completions.create({ model, messages, response_format: format })).rejects.toMatchObject({
      status: 422,
      message: expect.stringContaining(keyword),
    });
  }
});

test.each([
  ["^[\\w-.]+$", "a-b", "a b"],
  ["^[.-\\d]\\_\\:{x}]$", "-_:{x}]", "a"],
  ["\\A(?P<n>\\p{L}{2})[a\\-c]\\Z", "éa-", "éab"],
])("the pattern %s accepts %s, and not %s", async (pattern, good, bad) => {
  const handler = vi.fn();
  const engine = scriptedEngine([{ toolCalls: [good, bad].map((a) => ({ name: "f", arguments: { a } })) }, "done"]);
  await new Conversation(engine, {
    tools: [tool({ name: "f", parameters: objectOf({ type: "string", pattern }), handler })],
  }).send("go");
  expect(handler.mock.calls.map(([args]) => args)).toEqual([{ a: good }]);
});

test("a pattern that backtracks without end is given up", async () => {
  const chat = new Conversation(scriptedEngine([JSON.stringify({ a: `${"a".repeat(60)}!` })]));
  const schema = objectOf({ type: "string", pattern: "^(a+)+$" });
  await expect(chat.send("go", { schema })).rejects.toEqual(failsWith("INVALID_OUTPUT", /backtracks/));
});

test.each([
  [{ type: "string", minLength: 10, maxLength: 1 }, /minLength and maxLength/],
  [{ type: "integer", exclusiveMinimum: 1, exclusiveMaximum: 2 }, /exclusiveMinimum/],
  [{ type: "array", minItems: 1, items: false }, /#\/a\/0 is false/],
  [{ anyOf: [{ enum: [] }, false] }, /anyOf/],
])("the schema %j is refused at once, for a reply and for a tool", async (part, cause) => {
  const refusal = failsWith("INVALID_ARGUMENT", cause);
  await expect(new Conversation(scriptedEngine([])).send("go", { schema: objectOf(part) })).rejects.toEqual(refusal);
  expect(() => tool({ name: "f", parameters: objectOf(part) })).toThrow(refusal);
});

const Tree = z.object({
  leaf: z.boolean(),
  get next() {
    return Tree.nullable();
  },
});

test.each([
  ["an int64", objectOf({ type: "integer", minimum: -(2 ** 63), maximum: 2 ** 63 })],
  [
    "crossed bounds in one choice",
    objectOf({ anyOf: [{ type: "array", minItems: 3, maxItems: 1 }, { type: "null" }] }),
  ],
  ["boolean schemas", { ...objectOf({ type: "null" }), properties: { a: { type: "null" }, b: true, c: false } }],
  ["a recursive zod schema", Tree],
])("%s can be sampled, for a reply and for a tool", async (_name, schema) => {
  const engine = await tinyEngine();
  const chat = new Conversation(engine, { tools: [tool({ name: "f", parameters: schema })] });
  const options = { maxTokens: 8, seed: 1 };
  const reply = await chat.send("go", { ...options, schema, toolChoice: "none", prefix: "{" });
  expect(reply.text).toMatch(/^\{\s*("|$)/);
  expect((await chat.send("go", { ...options, toolChoice: "required" })).stopReason).toBe("maxTokens");
});
