import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { onTestFinished } from "vitest";
import { Model, Tokenizer } from "../../src/llama";
import { ChatTemplate } from "../../src/llama/chat-template";
import { TokenText } from "../../src/llama/token-text";
import { PromptBuilder } from "../../src/prompt/builder";
import { randomModel } from "./random-model";
import { llamaCppModels } from "./vocabularies";

const folder = join(llamaCppModels, "templates");

export const templates = readdirSync(folder)
  .filter((file) => file.endsWith(".jinja"))
  .map((file) => ({ name: file.replace(".jinja", ""), source: readFileSync(join(folder, file), "utf8") }));

/** A tiny model whose vocabulary has a token for everything in the template that looks like one. */
export function modelFor(source) {
  const found = [...new Set(source.match(/<[|｜][^<>\s'"{}]{1,40}>|<\/?[\w:]{2,30}\|?>|\[\/?[A-Z_]{3,30}\]/g))];
  const spellings = ["<eos>", "<bos>", ...found.filter((spelling) => !/^<[be]os>$/.test(spelling))];
  const isAdded = (spelling) => /think|tool_call/.test(spelling);
  const markup = [spellings.filter((spelling) => !isAdded(spelling)), spellings.filter(isAdded)];
  return {
    spellings,
    options: { markup, template: source, shape: { width: 64, heads: 1, layers: 1, feedForward: 32 } },
  };
}

export async function builderFor({ source, vocabulary }) {
  const { spellings, options } = modelFor(source);
  const path = vocabulary ? join(llamaCppModels, `ggml-vocab-${vocabulary}.gguf`) : await randomModel(options);
  const model = await Model.load(path, { vocabularyOnly: true });
  onTestFinished(() => model.dispose());
  const tokenizer = new Tokenizer(model);
  const template = await ChatTemplate.load(model, source);
  const builder = new PromptBuilder(template, new TokenText(tokenizer));
  const build = (request) => builder.build(request).then(({ prompt, ...rest }) => ({ ...prompt, ...rest }));
  return { build, renderer: builder.renderer, tokenizer, template, spellings };
}

export const templateNamed = (name) => templates.find((template) => template.name === name).source;
