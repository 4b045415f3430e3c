import { expect, test } from "vitest";
import { Conversation, tool } from "../../../src";
import { tinyEngine, watchDecodes } from "../../support/engines";
import { CALL, scriptedModel } from "../../support/scripted-model";
import { modelFor, templateNamed, templates } from "../../support/templates";

const parameters = { type: "object", properties: { city: { type: "string" } } };
const tools = ["weather", "time"].map((name) => tool({ name, description: "Looks it up", parameters }));

/** Their reasoning is a message of its own, which a random model never ends. */
const REASONS_APART = /gpt-oss|llm-jp|muse/;

test.each([
  ["openai-gpt-oss-120b", "<|channel|>analysis<|message|>", "<|channel|>commentary<|message|>"],
  ["llm-jp-llm-jp-4.1-8b-thinking", "<|channel|>analysis<|message|>", "<|channel|>commentary<|message|>"],
  ["muse-glimmer", " to=self<|message|>", " to=user<|message|>"],
  ["muse-spark", " to=self<|message|>", " to=user<|message|>"],
])("in %s, reasoning may come before a required call, and prose may not", async (name, reasoning, prose) => {
  const engine = await tinyEngine({ contextSize: 4096 }, modelFor(templateNamed(name)).options);
  const send = (prefix) =>
    new Conversation(engine, { tools }).send("Hello", { toolChoice: "required", maxTokens: 1, prefix });
  expect((await send(`${reasoning}Hm`)).stopReason).toBe("maxTokens");
  await expect(send(`${prose}Hm`)).rejects.toThrow("The grammar does not allow");
});

test.each(templates.filter(({ name }) => !REASONS_APART.test(name)))(
  "a model that would rather babble makes a required call at once in $name",
  async ({ source }) => {
    const engine = await tinyEngine({ contextSize: 4096 }, modelFor(source).options);
    const watch = watchDecodes();
    // Closes any id at once, and leaves out optional white space.
    const logitBias = Object.fromEntries(
      Object.entries({ '"': 20, " ": -20, " <": -1, "\n": -20, "\n\n": -20 }).map(([text, bias]) => [
        engine.tokenizer.encode(text)[0],
        bias,
      ]),
    );
    const options = { toolChoice: { name: "time" }, reasoning: false, maxTokens: 150, seed: 1, logitBias };
    const { text, usage } = await new Conversation(engine, { tools }).send("How are you today?", options);
    const written = engine.tokenizer.decode(watch.draws.at(-1).tokens.subarray(usage.promptTokens), true);
    expect([text.trim(), written]).toEqual(["", expect.stringMatching(/\btime\b/)]);
  },
);

test("a required call may follow reasoning", async () => {
  const { engine, watch } = await scriptedModel();
  const [think] = engine.tokenizer.encode("<think>", { parseSpecial: true });
  const options = {
    toolChoice: "required",
    reasoningBudget: 10,
    seed: 1,
    logitBias: { [think]: 100 },
    repeatPenalty: 100,
    maxTokens: 40,
  };
  const { reasoning, text, usage } = await new Conversation(engine, { tools }).send("Hello", options);
  const written = engine.tokenizer.decode(watch.draws.at(-1).tokens.subarray(usage.promptTokens), true);
  expect([reasoning.length > 0, text.trim()]).toEqual([true, ""]);
  expect(written).toMatch(/^<think>.+<\/think>\s*<tool_call>\n\{"name": "(weather|time)"/s);
});

test("a whole call inside reasoning that is never closed is still a call", async () => {
  const { engine, say } = await scriptedModel();
  say(`<think>\nI will look.\n${CALL}`);
  const { stopReason, toolCalls } = await new Conversation(engine, { tools }).send("Weather?");
  expect([stopReason, toolCalls.map(({ name }) => name)]).toEqual(["toolCalls", ["weather"]]);
});

test.each([
  ["its own format", {}, `${CALL}\n${CALL}`],
  [
    "the generic format",
    { chatTemplate: "chatml" },
    `<tool_call>[${Array(2).fill('{"name": "weather", "arguments": {"city": "Oslo"}}').join(", ")}]</tool_call>`,
  ],
])("arguments stream as events in %s", async (_name, options, written) => {
  const { engine, say, watch } = await scriptedModel(options);
  say(`One moment.\n${written}`);
  const reply = new Conversation(engine, { tools }).send("Weather?");
  const streamed = new Map();
  for await (const { type, call } of reply.events())
    if (type === "toolCallDelta")
      streamed.set(call.id, { ...call, arguments: (streamed.get(call.id)?.arguments ?? "") + call.arguments });
  const { text, toolCalls } = await reply;
  expect([text.trim(), toolCalls.length, [...streamed.values()]]).toEqual(["One moment.", 2, toolCalls]);
  expect(watch.force).toEqual([]);
});
