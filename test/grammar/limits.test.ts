import { spawnSync } from "node:child_process";
import { setImmediate } from "node:timers/promises";
import { expect, test, vi } from "vitest";
import { Conversation, tool } from "../../src";
import { Sampler } from "../../src/llama";
import { failsWith, ignoreTiming, tinyEngine, watchDecodes } from "../support/engines";
import { root } from "../support/processes";
import { words } from "../support/random";
import { randomModel } from "../support/random-model";
import { modelFor, templateNamed, templates } from "../support/templates";

const many = (count, make) => Array.from({ length: count }, (_, index) => make(index));
const objectOf = (properties) => ({ type: "object", properties, required: Object.keys(properties) });
const wide = (count) => ({
  type: "object",
  properties: Object.fromEntries(many(count, (index) => [`p${index}`, { type: "null" }])),
});
const tangled = { allOf: many(30, (index) => ({ anyOf: [{ required: [`a${index}`] }, { required: [`b${index}`] }] })) };

test.each([
  ["3,000 optional properties", wide(3000), '{"p2999": null, "p7": null}'],
  ["1,000 titled constants", { oneOf: many(1000, (index) => ({ const: `v${index}`, title: "t" })) }, '"v999"'],
  ["a long text with a pattern", { type: "string", pattern: "^[a-z ]+$" }, JSON.stringify(words(3000, 1))],
  ["a long text with a limit", { type: "string", maxLength: 100_000 }, JSON.stringify(words(3000, 1))],
  ["a long list", { type: "array", items: { type: "integer" } }, JSON.stringify(many(1000, (index) => index))],
])("%s are enforced", async (_name, schema, prefix) => {
  const chat = new Conversation(await tinyEngine({ contextSize: 4096 + 2048, chatTemplate: "chatml" }));
  expect((await chat.send("go", { schema, prefix })).value).toEqual(JSON.parse(prefix));
});

test("a schema with too many combinations is refused, while others are answered", async () => {
  const engine = await tinyEngine();
  const refused = new Conversation(engine, { owner: "a" }).send("go", { schema: tangled }).catch((error) => error);
  const other = new Conversation(engine, { owner: "b" }).send("go", { schema: { const: 7 } });
  expect((await Promise.race([refused, other])).value).toBe(7);
  expect(await refused).toEqual(failsWith("INVALID_ARGUMENT", /too many combinations/));
});

test("compiling a schema ends with the signal", async () => {
  const controller = new AbortController();
  const reply = new Conversation(await tinyEngine()).send("go", { schema: tangled, signal: controller.signal });
  for (let turn = 0; turn < 20; turn++) await setImmediate();
  controller.abort();
  expect((await reply).stopReason).toBe("aborted");
});

test("nothing is printed, whatever is wrong with a grammar or schema", async () => {
  const options = [
    { grammar: "root ::= (" },
    { grammar: "root ::= <[9999999]>" },
    { schema: { type: "string", pattern: "^(\\d)\\1$" } },
  ];
  const script = `const { loadEngine, Conversation } = require("kvchat");
    loadEngine(${JSON.stringify(await randomModel())}).then(async (engine) => {
      for (const each of ${JSON.stringify(options)})
        console.log(await new Conversation(engine).send("go", { ...each, maxTokens: 1 }).then(() => "ok", (error) => error.code));
    })`;
  const { stdout, stderr } = spawnSync(process.execPath, ["-e", script], { cwd: root, encoding: "utf8" });
  expect([stdout, stderr]).toEqual(["INVALID_ARGUMENT\nINVALID_ARGUMENT\nok\n", ""]);
});

test("forced text is verified in one step, and changes nothing in the reply", async () => {
  ignoreTiming();
  const names = ["first name of the customer", "place where they live", "whether they want the letter"];
  const schema = objectOf(Object.fromEntries(names.map((name) => [name, { type: "boolean" }])));
  const engines = [await tinyEngine({ speculation: true }), await tinyEngine()];
  // A model that has just written a text tends to split it into the same tokens again; this one needs a push.
  const usual = engines[0].tokenizer.encode(JSON.stringify(names));
  const logitBias = Object.fromEntries(
    Array.from(usual, (token) => [token, 10 * engines[0].tokenizer.decode(Int32Array.of(token)).length]),
  );
  const watch = watchDecodes();
  const runs = [];
  for (const engine of engines) {
    watch.batches = [];
    const { text } = await new Conversation(engine).send("go", { schema, temperature: 0, logitBias });
    runs.push({ text, steps: watch.batches.length });
  }
  expect(runs[0].text).toBe(runs[1].text);
  expect(runs[0].steps).toBeLessThan(runs[1].steps - 10);
});

test.each(templates)("a schema holds a reply in $name, and a tool's schema compiles", async ({ name, source }) => {
  const engine = await tinyEngine({ contextSize: 4096 }, modelFor(source).options);
  const schema = objectOf({
    "a/b": { type: "number", minimum: 0.5, maximum: 1 },
    next: { anyOf: [{ $ref: "#" }, true] },
  });
  const chat = new Conversation(engine, { tools: [tool({ name: "f", parameters: schema })] });
  expect((await chat.send("go", { maxTokens: 1, seed: 1, toolChoice: "required" })).stopReason).toBe("maxTokens");
  // It would otherwise spell out a tag that opens reasoning, or choose that channel, and never close it.
  const encode = (text) => engine.tokenizer.encode(text, { continues: true })[0];
  const logitBias = { [encode("{")]: 50, [encode("f")]: 20, [encode("<")]: -20, [encode(" ")]: -20 };
  const options = {
    logitBias,
    prefix: /gpt-oss|llm-jp/.test(name) ? "<|channel|>final<|message|>" : "",
    schema: objectOf({ n: { type: "integer", minimum: 7, maximum: 7 } }),
    reasoning: false,
    seed: 4,
    maxTokens: 200,
  };
  expect((await new Conversation(engine).send("go", options)).value).toEqual({ n: 7 });
});

const conditional = {
  ...objectOf({ action: { enum: many(12, (index) => `a${index}`) } }),
  allOf: many(12, (index) => ({
    if: { properties: { action: { const: `a${index}` } } },
    ["th" + "en"]: { required: [`p${index}`] },
  })),
};

test.each([
  ["many conditions", many(5, () => conditional)],
  [
    "many long addresses",
    many(30, (index) => objectOf({ at: { type: "string", format: "uri", maxLength: 500 + index } })),
  ],
  [
    "mistakes",
    [{ pattern: "(?i)a++" }, { $ref: "#/$defs/gone" }, { type: "file" }, { type: "string", enum: [1] }].map((odd) =>
      objectOf({ odd }),
    ),
  ],
])("tools with %s can all be offered", async (_name, schemas) => {
  const tools = schemas.map((parameters, index) => tool({ name: `t${index}`, parameters }));
  const engine = await tinyEngine({ chatTemplate: templateNamed("Qwen-Qwen3-0.6B"), contextSize: 8192 });
  expect((await new Conversation(engine, { tools }).send("go", { maxTokens: 1 })).usage.generatedTokens).toBe(1);
});

/** Returns a function that gives a text to the sampler of a turn with a tool. */
async function replyTo(source, options) {
  const engine = await tinyEngine({ contextSize: 4096 }, modelFor(source).options);
  const from = vi.spyOn(Sampler, "from");
  const tools = [tool({ name: "w", parameters: objectOf({ t: { type: "string" }, n: { type: "integer" } }) })];
  await new Conversation(engine, { tools }).send("go", { maxTokens: 1, reasoning: true, ...options });
  const settings = from.mock.lastCall;
  return async (text) => {
    const tokens = engine.tokenizer.encode(text, { parseSpecial: true, continues: true });
    (await Sampler.from(...settings)).accept(tokens, { inReply: true });
  };
}

test.each(templates.filter(({ source }) => /think/.test(source)))(
  "$name may reason at length before a required call",
  async ({ source }) => {
    const accept = await replyTo(source, { toolChoice: "required" });
    // Formats differ in who opens the reasoning, so either text may be refused, but not for its length.
    for (const opening of ["", "<think>"])
      expect((await accept(opening + words(1500, 1)).catch(({ message }) => message)) ?? "").not.toMatch(/ambiguous/);
  },
);

test("a reasoning tag in an argument is only text", async () => {
  const accept = await replyTo(templateNamed("Qwen-Qwen3-0.6B"), {});
  const call = '<tool_call>\n{"name": "w", "arguments": {"t": "a <think> b", "n": ';
  await accept(`${call}1}}`);
  await expect(accept(`${call}oops`)).rejects.toThrow(/does not allow/);
});
