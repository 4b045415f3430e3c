import Ajv from "ajv/dist/2020";
import addFormats from "ajv-formats";
import { expect, test } from "vitest";
import { z } from "zod";
import { Conversation } from "../../src";
import { readOptions } from "../../src/core/checks";
import { samplingOptions } from "../../src/core/generation-options";
import { linkSchemas } from "../../src/grammar/link";
import { Sampler } from "../../src/llama";
import pydantic from "../fixtures/pydantic-schemas.json";
import { failsWith, tinyContext, tinyEngine } from "../support/engines";
import { randomSchemas } from "../support/random-schemas";

const ROUNDS = Number(process.env.KVCHAT_TEST_SCHEMAS ?? 150);

// Ajv shares no code with the grammars, or with the validator that kvchat uses.
const ajv = addFormats(new Ajv({ strict: false, multipleOfPrecision: 6, logger: false }));
const checkerOf = (schema) => ajv.compile(structuredClone(schema));

const closed = (names, required = []) => ({
  type: "object",
  properties: Object.fromEntries(names.map((name) => [name, {}])),
  required,
  additionalProperties: false,
});

/** A model with random weights, nudged towards the characters that finish a value. */
async function sampler() {
  const engine = await tinyEngine({ chatTemplate: "chatml" });
  const tokenOf = (text) => engine.tokenizer.encode(text, { continues: true })[0];
  const logitBias = Object.fromEntries([...'"]},@.:'].map((text) => [tokenOf(text), 5]));
  return (schema, seed) => {
    const options = { schema, seed, logitBias, temperature: 1.5, topK: 0, topP: 1, minP: 0, maxTokens: 300 };
    return new Conversation(engine).send("go", options);
  };
}

/** Returns a function that compiles a schema into a test of whether its grammar matches a text. */
async function matchers() {
  const { model } = await tinyContext();
  return async (schema) => {
    const lines = ['root ::= value "!"', `d ::= @document 0 ${JSON.stringify(schema)}`, 'value ::= @schema 0 "#"'];
    const grammar = await linkSchemas(lines.join("\n"));
    const built = await Sampler.from(model, readOptions(samplingOptions, {}, ""), grammar);
    return (text) => built.forcedAfter(`${text}!`) !== undefined;
  };
}

test("whatever is sampled to a random schema satisfies it, and none that has a value is refused", async () => {
  const sample = await sampler();
  let finished = 0;
  for (let seed = 0; seed < ROUNDS; seed++) {
    const random = randomSchemas(seed);
    const schema = random.schema();
    const [isValid, shown] = [checkerOf(schema), `${seed} ${JSON.stringify(schema)}`];
    const reply = await sample(schema, seed).catch((error) => error);
    if (reply instanceof Error) {
      expect(reply.message, shown + reply.message).toMatch(/No value can satisfy/);
      expect(
        Array.from({ length: 200 }, () => random.value()).filter((value) => isValid(value)),
        shown,
      ).toEqual([]);
    } else if (reply.stopReason === "end") {
      expect(isValid(JSON.parse(reply.text)), `${shown} ${reply.text}`).toBe(true);
      finished++;
    }
  }
  expect(finished).toBeGreaterThan(ROUNDS * 0.7);
});

test("a random schema's grammar takes exactly the numbers, strings and literals that are valid", async () => {
  const compile = await matchers();
  let accepted = 0;
  for (let seed = 0; seed < ROUNDS; seed++) {
    const random = randomSchemas(seed);
    const schema = random.scalarSchema();
    const [isValid, matches] = [checkerOf(schema), await compile(schema).catch(() => () => false)];
    for (const value of Array.from({ length: 100 }, () => random.value(2))) {
      expect(matches(JSON.stringify(value)), `${seed} ${JSON.stringify([schema, value])}`).toBe(isValid(value));
      if (isValid(value)) accepted++;
    }
  }
  expect(accepted).toBeGreaterThan(ROUNDS * 10);
});

const Tree = z.object({
  id: z.int().min(1),
  get children() {
    return z.array(Tree).max(1);
  },
});
const ZOD = {
  times: z.object({ day: z.iso.date(), at: z.iso.datetime(), clock: z.iso.time(), span: z.iso.duration() }),
  addresses: z.object({ id: z.uuid(), mail: z.email(), v4: z.ipv4(), v6: z.ipv6() }),
  numbers: z.object({ score: z.number().min(0).max(1), step: z.int().multipleOf(15), more: z.number().positive() }),
  strings: z.object({
    code: z.string().regex(/^[A-Z]{2}-\d{3}$/),
    tag: z.string().startsWith("#").endsWith(".").max(9),
  }),
  unions: z.discriminatedUnion("kind", [
    z.object({ kind: z.literal("a"), n: z.int32() }),
    z.object({ kind: z.literal("b") }),
  ]),
  collections: z.object({ pair: z.tuple([z.boolean(), z.null()]), map: z.record(z.enum(["x", "y"]), z.boolean()) }),
  intersection: z.intersection(z.object({ a: z.boolean() }), z.object({ b: z.enum(["c"]).optional() })),
  recursion: Tree,
};

test.each([...Object.entries(ZOD), ...Object.entries(pydantic)])(
  "replies to zod's or pydantic's %s are valid",
  async (_name, schema) => {
    const sample = await sampler();
    const isValid = "safeParse" in schema ? (value) => schema.safeParse(value).success : checkerOf(schema);
    let finished = 0;
    for (let seed = 0; seed < 8; seed++) {
      const { stopReason, text } = await sample(schema, seed);
      if (stopReason !== "end") continue;
      expect(isValid(JSON.parse(text)), text).toBe(true);
      finished++;
    }
    expect(finished).toBeGreaterThan(0);
  },
);

test.each([
  ["date", ["2024-02-29", "2000-02-29", "1999-12-31"], ["2023-02-29", "1900-02-29", "2024-04-31"]],
  ["date-time", ["2024-01-05T23:59:00.25+05:30"], ["2024-01-05T23:59:00", "2024-01-05T24:00:00Z"]],
  ["email", ["o'neil.j+x@mail.example.org", "a@xn--bcher-kva.org"], ["a@b", "a..b@c.org"]],
  [
    "uri",
    [
      "https://example.org:80/a%20b?c=d#e",
      "mailto:a@b.org",
      "file:///tmp/x",
      "postgres://me:pw@my_db:5432/x",
      "http://[::1]:80/",
    ],
    ["example.org", "http://a b"],
  ],
  ["ipv6", ["::", "::1", "fe80::1:2", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2:3:4:5:6:7"]],
  ["duration", ["P1Y2M", "PT5M30S"], ["P", "PT"]],
])("the format %s takes its usual spellings", async (format, good, bad) => {
  const matches = await (await matchers())({ type: "string", format });
  expect([...good, ...bad].filter((text) => matches(JSON.stringify(text)))).toEqual(good);
});

test.each([
  [{ type: "integer", maximum: 2 ** 63 }, ["9223372036854770000", "-5"], ["9223372036854775808", "1.5"]],
  [
    { type: "number", exclusiveMaximum: 1, minimum: 0 },
    ["0.999999999999999", "0"],
    ["0.99999999999999999", "1.0", "85"],
  ],
  [{ type: "number", minimum: 0 }, ["6.02e23", "1e-9"], ["-1e-9"]],
  [{ type: "number", exclusiveMinimum: 0, maximum: 1e-20 }, ["0.00000000000000000001"], ["0", "0.1"]],
  [{ type: "number", multipleOf: 0.01 }, ["19.99", "-0.1"], ["0.001"]],
  [{ type: "integer", multipleOf: 1e6 }, ["0", "25000000"], ["25000001"]],
  [{ type: "integer", minimum: 3, exclusiveMinimum: true }, ["4"], ["3"]],
  [{ type: "string", maxLength: 1 }, ['"😀"', '"\\ud83d\\ude00"', '"\\n"'], ['"\\ud83d"', '"ab"', '"\n"']],
  [{ type: "string", minLength: 300, maxLength: 5000 }, [`"${"é".repeat(300)}"`], [`"${"é".repeat(299)}"`]],
  [{ const: { a: [1, "b"] } }, ['{"a": [1, "b"]}', '{"a":[1,"b"]}'], ['{"a": [1]}']],
  [{ type: "string", nullable: true }, ["null", '"a"'], ["1"]],
  [{ oneOf: [{ format: "date" }, { format: "ipv4" }] }, ['"2024-01-05"', '"1.2.3.4"'], ['"a"']],
  [{ oneOf: [closed(["a"], ["a"]), closed(["a", "b"], ["a", "b"])] }, ['{"a":1}', '{"a":1,"b":2}'], ['{"b":2}']],
  [{ oneOf: [closed(["a"]), closed(["b"])] }, ['{"a":1}', '{"b":1}'], ["{}"]],
  [
    {
      prefixItems: [
        { $id: "n", type: "null" },
        { $id: "n", type: "null" },
      ],
    },
    ["[null,null]"],
    ["[null,1]"],
  ],
  [{ type: "object" }, ['{"a": {"b": [1, null]}}', "{}"], ["[]"]],
  [{ $defs: { n: { $anchor: "n", type: "null" } }, items: { $ref: "#n" } }, ["[null]"], ["[1]"]],
])("%j takes %j, and not %j", async (schema, good, bad) => {
  const matches = await (await matchers())(schema);
  expect([...good, ...bad].filter(matches)).toEqual(good);
});

test.each([
  [{ type: "string", pattern: "^\\d{5}$", maxLength: 4 }, /No value can satisfy/],
  [{ allOf: [{ type: "string" }, { type: "null" }] }, /No value can satisfy/],
  [{ type: "object", properties: { next: { $ref: "#" } }, required: ["next"] }, /No value can satisfy/],
  [{ $ref: "https://example.org/other.json" }, /\$ref "https:.*" names no part/],
  [{ type: "string", pattern: "(" }, /pattern is not valid/],
])("%j is refused before anything is sampled", async (schema, cause) => {
  await expect((await sampler())(schema, 1)).rejects.toEqual(failsWith("INVALID_ARGUMENT", cause));
});
