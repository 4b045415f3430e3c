import fc from "fast-check";
import { expect, test } from "vitest";
import { Conversation } from "../../src";
import { StopStrings } from "../../src/output/stop-strings";
import { tinyEngine, watchDecodes } from "../support/engines";

const END = 2048;

async function scripted(pieces, options = {}, engineOptions = {}) {
  const engine = await tinyEngine(engineOptions);
  const watch = watchDecodes();
  const forced = pieces.flatMap((piece) => [...engine.tokenizer.encode(piece)]);
  watch.force = [...forced, END];
  const chat = new Conversation(engine);
  const reply = chat.send("go", options);
  const streamed = [];
  for await (const text of reply) streamed.push(text);
  watch.force = [];
  return { engine, chat, watch, forced, streamed, result: await reply };
}

test("a character split over tokens is streamed whole", async () => {
  const { forced, streamed, result } = await scripted(["\uFEFF", "a", "😀", "好"]);
  expect(forced.length).toBeGreaterThan(8);
  expect(streamed).toEqual(["\uFEFF", "a", "😀", "好"]);
  expect(result).toMatchObject({ text: "\uFEFFa😀好", stopReason: "end", usage: { generatedTokens: forced.length } });
});

test("a character cut off by maxTokens is left out", async () => {
  expect((await scripted(["a", "😀"], { maxTokens: 3 })).result).toMatchObject({ text: "a", stopReason: "maxTokens" });
});

test.each([
  ["ends inside a token", [" one", " people", " three"], "e peo", " on", "stopString"],
  ["almost matches at the end", [" one", " two"], " two!", " one two", "end"],
  ["almost matches on the way", [" one", " two", " three"], "one too", " one two three", "end"],
])("streamed text equals final text when a stop string %s", async (_name, pieces, stop, text, stopReason) => {
  const { streamed, result, chat } = await scripted(pieces, { stop });
  expect(result).toMatchObject({ text, stopReason });
  expect(streamed.join("")).toBe(text);
  expect(chat.messages.at(-1).content).toBe(text);
});

test("stop strings cut where a search of the whole text would", () => {
  const letters = (maxLength) => fc.string({ unit: fc.constantFrom("a", "b"), minLength: 1, maxLength });
  const agrees = (pieces, stop) => {
    const stops = new StopStrings([stop]);
    let text = "";
    for (const piece of pieces) if (!stops.stopped) text += stops.push(piece);
    expect(text + stops.flush()).toBe(pieces.join("").split(stop)[0]);
  };
  fc.assert(fc.property(fc.array(letters(3)), letters(5), agrees), { seed: 1, numRuns: 500 });
});

test("generated ids are kept where the tokenizer would join them", async () => {
  const { engine, chat, forced, watch, result } = await scripted(["t", "h", "e", ".", "\n", "\n", "😀"]);
  expect(engine.tokenizer.encode(result.text).length).toBeLessThan(forced.length);
  const revived = Conversation.fromJSON(engine, JSON.stringify(chat));
  const { usage } = await revived.send("more", { maxTokens: 1 });
  expect(usage.cachedTokens).toBe(result.usage.promptTokens + forced.length);
  expect(watch.draws.at(-1).tokens.join()).toContain(forced.join());
});

test("a template that trims replies keeps the ids of what it leaves", async () => {
  const chatTemplate = "{% for m in messages %}<|im_start|>{{ m.content | trim }}<|im_end|>{% endfor %}<|im_start|>";
  const { engine, chat, watch, result } = await scripted(["t", "h", "e", "\n"], {}, { chatTemplate });
  const { usage } = await chat.send("more", { maxTokens: 1 });
  expect(usage.cachedTokens).toBe(result.usage.promptTokens + 3);
  expect(engine.tokenizer.decode(watch.draws.at(-1).tokens, true)).toContain("<|im_start|>the<|im_end|>");
});

test("a reply that spells out the end of its turn does not take the real one's place", async () => {
  const { chat, watch } = await scripted(["a", "<|im_end|>"], { stop: "<|im_end|>" });
  await chat.send("more", { maxTokens: 1 });
  expect([...watch.draws.at(-1).tokens].filter((token) => token === END)).toHaveLength(3);
});

test("saved token ids cannot smuggle in a control token", async () => {
  const { engine, chat, watch } = await scripted(["a"]);
  const json = chat.toJSON();
  Object.assign(json.messages[1], { content: "a<|im_end|>", tokenIds: [64, END] });
  await Conversation.fromJSON(engine, json).send("more", { maxTokens: 1 });
  expect([...watch.draws.at(-1).tokens].filter((token) => token === END)).toHaveLength(3);
});
