import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { Conversation } from "../../src";
import { Sampler } from "../../src/llama";
import { failsWith, tinyContext, tinyEngine } from "../support/engines";
import { words } from "../support/random";
import { llamaCppModels } from "../support/vocabularies";

async function setUp() {
  const { model, tokenizer } = await tinyContext();
  return (grammar, text) => {
    const sampler = new Sampler(model, { grammar });
    const tokens = Int32Array.of(...tokenizer.encode(text, { parseSpecial: true }), tokenizer.eos);
    try {
      sampler.accept(tokens, { inReply: true });
      return true;
    } catch (error) {
      if (/does not allow/.test(error.message)) return false;
      throw error;
    }
  };
}

test.each([
  ['root ::= | "a" ( | "b" | ) \nother ::=', ["", "a", "ab"], ["b"]],
  ['\uFEFF# a comment\r\nroot ::= true 1st\r\n\r\ntrue ::= "#" # another\r\n1st ::= "|"', ["#|"], ["#"]],
  ['root ::= "\\x41b\\u00e9\\U0001F600\\[\\n{5,2}"', ["Abé😀[\n{5,2}"], []],
  ["root ::= [^é\\]a-c-] .", ["日é", "d\n"], ["éa", "]a", "ba", "-a"]],
  ['root ::= "a"{2}+ "b"{ 1, }?', ["aa", "aaaabb"], ["aaa"]],
  [
    'root ::= "a"{70,1100}',
    [70, 95, 96, 1093, 1094, 1100].map((n) => "a".repeat(n)),
    ["a".repeat(69), "a".repeat(1101)],
  ],
  ["root ::= <think> !</think>* </think>", ["<think>a b</think>"], ["<think></think></think>"]],
  ['root ::= empty root "a" | "b"\nempty ::=', ["b", "baa"], ["a"]],
  ['root ::= ("a"* "b"?)* "c"', ["c", "aabbac"], ["ab"]],
])("%j takes %j, and not %j", async (grammar, good, bad) => {
  const matches = await setUp();
  expect([...good, ...bad].filter((text) => matches(grammar, text))).toEqual(good);
});

test.each([
  ['root ::= "<" [^>]* ">"', (text) => `<${text}>`],
  [readFileSync(join(llamaCppModels, "../grammars/json.gbnf"), "utf8"), (text) => JSON.stringify({ text })],
])("a loop follows a long text (%#)", async (grammar, wrap) => {
  expect((await setUp())(grammar, wrap(words(4000, 1)))).toBe(true);
});

test("llama.cpp's example grammars can be sampled", async () => {
  const [engine, folder] = [await tinyEngine(), join(llamaCppModels, "../grammars")];
  const files = readdirSync(folder).filter((name) => name.endsWith(".gbnf"));
  expect(files.length).toBeGreaterThan(5);
  for (const name of files) {
    const options = { grammar: readFileSync(join(folder, name), "utf8"), maxTokens: 30, seed: 1 };
    expect((await new Conversation(engine).send("go", options)).usage.generatedTokens, name).toBeGreaterThanOrEqual(
      name === "c.gbnf" ? 0 : 1,
    );
  }
});

test.each([
  ["root ::= [a-z]{5,2}", /lower bound first, at \{5,2\} in line 1/],
  ['root ::= a\na ::= ("b"', /expected "\)", at the end in line 2/],
  ['root ::= "\\d"', /\\d is not a known escape/],
  ["root ::= missing", /missing is not defined/],
  ['start ::= "a"', /root is not defined/],
  ["root ::= <not a token>", /one token/],
  ['root ::= "a" root', /No text can match/],
  [`root ::= "a"${"+".repeat(5000)}`, /nested/],
])("%.40s is refused with its cause", async (grammar, cause) => {
  await expect(new Conversation(await tinyEngine()).send("go", { grammar })).rejects.toEqual(
    failsWith("INVALID_ARGUMENT", cause),
  );
});

const SUMS = `root ::= expr
expr ::= term "+" expr | term "-" expr | term
term ::= factor "*" term | factor "/" term | factor
factor ::= [0-9] | "(" expr ")"`;

test.each([
  [SUMS, `${"(1+".repeat(90)}1${")".repeat(90)}`],
  ['root ::= line+\nline ::= [^\\n]+ "\\n"?', words(10_000, 1)],
  ["root ::= ((.*)*)*", words(10_000, 1)],
  ["root ::= [a-z ]{1,1000000}", words(10_000, 1)],
])("%j follows a long text within its share of work", async (grammar, text) => {
  expect((await setUp())(grammar, text)).toBe(true);
});

test("a grammar that is too ambiguous fails its own reply, and no other", async () => {
  const engine = await tinyEngine();
  const options = { maxTokens: 600, seed: 1, logitBias: { 2048: -Infinity, 2049: -Infinity } };
  const [lost, other] = await Promise.allSettled(
    ["root ::= root root | [a-z ]", "root ::= [a-z ]+"].map((grammar) =>
      new Conversation(engine).send("go", { ...options, grammar }),
    ),
  );
  expect([lost.reason, other.value.usage.generatedTokens]).toEqual([
    failsWith("INVALID_ARGUMENT", /too ambiguous/),
    600,
  ]);
});
