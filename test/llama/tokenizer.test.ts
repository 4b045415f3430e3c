import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { Context, Model, Tokenizer } from "../../src/llama";
import { text, writeGguf } from "../../src/models/convert/gguf-writer";
import { failsWith, temporaryFolder } from "../support/engines";
import { words } from "../support/random";
import { describeRandomModel } from "../support/random-model";
import { llamaCppModels } from "../support/vocabularies";

async function open(name) {
  const model = await Model.load(join(llamaCppModels, `ggml-vocab-${name}.gguf`), { vocabularyOnly: true });
  onTestFinished(() => model.dispose());
  return { model, tokenizer: new Tokenizer(model) };
}

const withCases = readdirSync(llamaCppModels).flatMap((file) => /^ggml-vocab-(.*)\.gguf\.inp$/.exec(file)?.[1] ?? []);

test.each(withCases)("matches llama.cpp's own cases for %s", async (name) => {
  const { tokenizer } = await open(name);
  const read = (ending) => readFileSync(join(llamaCppModels, `ggml-vocab-${name}.gguf.${ending}`), "utf8");
  const inputs = read("inp").split("\n__ggml_vocab_test__\n").slice(0, -1);
  const expected = read("out").split("\n");
  expect(inputs.length).toBeGreaterThan(40);
  for (const [index, input] of inputs.entries()) {
    expect(tokenizer.encode(input).join(" ")).toBe(expected[index].trim());
    expect((await tokenizer.encodeAsync(input)).join(" ")).toBe(expected[index].trim());
  }
});

test.each(["llama-spm", "deepseek-llm", "falcon", "qwen2"])("%s survives endless words and spaces", async (name) => {
  const { tokenizer } = await open(name);
  for (const input of ["a".repeat(100_000), `${" ".repeat(100_000)}x`, `x${"😀".repeat(20_000)}`, words(20_000, 1)]) {
    expect(tokenizer.decode(await tokenizer.encodeAsync(input, { continues: true })) === input).toBe(true);
  }
});

test("special tokens are parsed and added only when asked", async () => {
  const { tokenizer } = await open("llama-spm");
  expect([...tokenizer.encode("</s>")]).not.toContain(tokenizer.eos);
  expect([...tokenizer.encode("</s>", { parseSpecial: true, addSpecial: true })]).toEqual([
    tokenizer.bos,
    tokenizer.eos,
  ]);
  expect(tokenizer.decode(Int32Array.of(tokenizer.eos))).toBe("");
  expect(tokenizer.decode(Int32Array.of(tokenizer.eos), true)).toBe("</s>");
});

test("bad ids, and models without a vocabulary or weights, are errors", async () => {
  const { model, tokenizer } = await open("gpt-2");
  expect(() => tokenizer.decode(Int32Array.of(tokenizer.size))).toThrow(failsWith("INVALID_ARGUMENT"));
  expect(() => tokenizer.isControl(-1)).toThrow(failsWith("INVALID_ARGUMENT"));
  await expect(Context.create(model)).rejects.toEqual(failsWith("INVALID_ARGUMENT", /vocabularyOnly/));

  const path = join(temporaryFolder(), "bare.gguf");
  const { metadata } = await describeRandomModel({ metadata: { "tokenizer.ggml.model": text("none") } });
  await writeGguf(path, metadata, []);
  const bare = new Tokenizer(await Model.load(path, { vocabularyOnly: true }));
  expect(() => bare.encode("hello")).toThrow(failsWith("INVALID_ARGUMENT", /no vocabulary/));
});
