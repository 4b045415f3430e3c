import { readFileSync } from "node:fs";
import { join } from "node:path";
import { Conversation, loadEngine, recall, summarize, truncateHead, type WindowPolicy } from "kvchat";
import { Context, Model, Tokenizer } from "kvchat/native";
import { vendored } from "../../vendor";
import type { Plan } from "../compare";
import { mean, median, repeated, rounded, table, timed } from "../statistics";
import { history, tinyEngine } from "./probes";

const policies: Record<string, () => WindowPolicy> = { truncateHead, summarize, recall };

const THINGS =
  "cat dog boat horse parrot bicycle teacher neighbour dentist village school band garden robot turtle sister uncle shop team island".split(
    " ",
  );
const NAMES =
  "Biscuit Rufus Marigold Thunder Pablo Comet Hopkins Greta Okafor Elmstead Fairview Voltage Eden Sprocket Sheldon Ingrid Boris Trinkets Falcons Skerry".split(
    " ",
  );
const TOPICS = "rain coffee chess bridges winter maps paper trains honey music clocks rivers glass".split(" ");

/** 200 turns in a 2,048-token window: 20 facts, 160 turns of small talk, then a question for each fact. */
export async function facts({ model, threads }: Plan): Promise<string> {
  const rows: string[][] = [];
  for (const [name, policy] of Object.entries(policies)) {
    const engine = await loadEngine(model, { threads, contextSize: 2048 });
    let seen = "";
    const { generate } = engine;
    engine.generate = (request, ...rest) => {
      seen = request.messages.map(({ content }) => content).join();
      return generate.call(engine, request, ...rest);
    };
    const chat = new Conversation(engine, { window: policy() });
    const say = async (text: string): Promise<string> =>
      (await chat.send(text, { temperature: 0, maxTokens: 12 })).text;
    for (const [index, thing] of THINGS.entries()) await say(`My ${thing} is called ${NAMES[index]}.`);
    for (let turn = 0; turn < 160; turn++)
      await say(`Tell me one more thing about ${TOPICS[turn % TOPICS.length]}, please.`);
    let [present, answered] = [0, 0];
    for (const [index, thing] of THINGS.entries()) {
      answered += Number((await say(`What is my ${thing} called?`)).includes(NAMES[index]!));
      present += Number(seen.includes(NAMES[index]!));
    }
    rows.push([`\`${name}\``, String(present), String(answered)]);
    await engine.dispose();
  }
  return table(["Policy", "Facts in the window when asked, of 20", "Answered"], rows);
}

export async function growth(): Promise<string> {
  const engine = await tinyEngine({ contextSize: 2048 });
  const lengths = [100, 1000, 10_000];
  const windows = {
    truncateHead: truncateHead(),
    summarize: summarize({ write: () => "A summary." }),
    recall: recall(),
  };
  const rows: string[][] = [];
  for (const [name, window] of [Object.entries(windows)[0]!, ...Object.entries(windows)]) {
    const cells = await repeated(lengths.length, async (index) => {
      const chat = new Conversation(engine, { window });
      await chat.append(history(lengths[index]!));
      const times = await repeated(60, (turn) =>
        timed(() => chat.send(`What was said about item${turn}?`, { maxTokens: 1 })),
      );
      return rounded(median(times));
    });
    rows.push([`\`${name}\``, ...cells]);
  }
  await engine.dispose();
  // The first row only warmed up the compiler.
  return table(["A turn, ms", ...lengths.map((length) => `${rounded(length)} messages`)], rows.slice(1));
}

/** Perplexity of the 256 tokens that follow a truncation from 1,792 tokens to 1,280, over several stretches of text. */
export async function shift({ model: path, threads }: Plan): Promise<string> {
  const model = await Model.load(path);
  const context = await Context.create(model, { threads, size: 2560, maxOutputs: 256 });
  const text = new Tokenizer(model).encode(readFileSync(join(vendored, "docs/build.md"), "utf8"));
  const [head, dropped, full] = [32, 512, 1792];
  const evaluate = async (tokens: Int32Array): Promise<void> => {
    for (let at = 0; at < tokens.length; at += 512)
      await context.decode([{ sequence: 0, tokens: tokens.subarray(at, at + 512) }]);
  };
  const loss = async (tokens: Int32Array): Promise<number> => {
    await context.decode([{ sequence: 0, tokens: tokens.subarray(0, 256), outputs: 256 }]);
    const surprise = (row: number, logits = context.logits(row)): number =>
      Math.log(logits.reduce((sum, logit) => sum + Math.exp(logit), 0)) - logits[tokens[row + 1]!]!;
    const losses = Array.from({ length: 256 }, (_, row) => surprise(row));
    context.remove(0);
    return mean(losses);
  };
  const losses = await repeated(4, async (stretch) => {
    const tokens = text.subarray(2049 * stretch);
    await evaluate(Int32Array.of(...tokens.subarray(0, head), ...tokens.subarray(head + dropped, full)));
    const exact = await loss(tokens.subarray(full));
    await evaluate(tokens.subarray(0, full));
    context.remove(0, head, head + dropped);
    context.shift(0, -dropped, head + dropped);
    return [exact, await loss(tokens.subarray(full))];
  });
  await context.dispose();
  return table(
    ["KV after truncation", "Perplexity"],
    ["exact", "shift"].map((name, index) => [name, Math.exp(mean(losses.map((pair) => pair[index]!))).toFixed(3)]),
  );
}
