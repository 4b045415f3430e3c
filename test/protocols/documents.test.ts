import { expect, test } from "vitest";
import { Conversation, fromOpenAIMessages, toOpenAIMessages } from "../../src";
import { scriptedEngine } from "../../src/testing";
import { failsWith } from "../support/engines";

const call = { id: "c1", type: "function", function: { name: "find", arguments: '{"z":1,"a":2}' } };
const clean = [
  { role: "system", content: "Be brief." },
  { role: "user", content: "Find it" },
  { role: "assistant", content: "", reasoning_content: "hm", tool_calls: [call] },
  { role: "tool", content: "here", tool_call_id: "c1" },
];
const loose = [
  { role: "Developer", content: [{ type: "text", text: "Be brief." }] },
  { role: " USER", content: "Find it", name: "someone", tool_calls: null },
  {
    role: "assistant",
    content: null,
    refusal: null,
    reasoning: "hm",
    tool_calls: [{ ...call, function: { name: "find", arguments: { z: 1, a: 2 } } }],
  },
  clean[3],
];

test.each([
  ["an array", clean],
  ["loose forms", loose],
  ["a saved request", JSON.stringify({ model: "m", messages: clean })],
  ["a Windows file", `\uFEFF${JSON.stringify(clean, null, 2).replaceAll("\n", "\r\n")}\r\n`],
  ["JSON Lines", `\uFEFF${clean.map((message) => JSON.stringify(message)).join("\r\n\r\n")}\n`],
])("%s imports, and exports clean", async (_name, source) => {
  const chat = new Conversation(scriptedEngine([]));
  await chat.append(fromOpenAIMessages(source));
  expect(toOpenAIMessages(chat)).toEqual(clean);
});

const plain = [clean[0], clean[1], { role: "assistant", content: "Here" }];
const shareGpt = {
  id: "1",
  conversations: ["system", "Human", "gpt"].map((from, index) => ({ from, value: plain[index].content })),
};
const node = (parent, role, text, more) => ({
  parent,
  message: { author: { role }, content: { content_type: "text", parts: [text] }, recipient: "all", ...more },
});
const chatGpt = {
  title: "Finding",
  current_node: "answer",
  mapping: {
    root: { parent: null, message: null },
    hidden: node("root", "system", "", { metadata: { is_visually_hidden_from_conversation: true } }),
    system: node("hidden", "system", "Be brief."),
    abandoned: node("system", "user", "Lose it"),
    question: node("system", "user", "Find it"),
    search: node("question", "assistant", "it", { recipient: "browser" }),
    found: node("search", "tool", "a page"),
    answer: node("found", "assistant", "Here"),
  },
};

test.each([
  ["a request with a system text", { system: "Be brief.", messages: plain.slice(1) }],
  ["a request with system blocks", { system: [{ type: "text", text: "Be brief." }], messages: plain.slice(1) }],
  ["a Responses request", { instructions: "Be brief.", input: plain.slice(1) }],
  ["a fine-tuning file of one chat", { messages: plain }],
  ["a request that gives its system prompt twice", { system: "Be brief.", messages: plain }],
  ["OpenAI's keys in ShareGPT's list", { conversations: plain }],
  ["ShareGPT's keys in OpenAI's list", { messages: shareGpt.conversations }],
  ["ShareGPT", [shareGpt]],
  ["ShareGPT's bare turns", shareGpt.conversations],
  ["a ChatGPT export", [chatGpt]],
])("%s loads, as a value and as a Windows file", (_name, source) => {
  const text = `\uFEFF${JSON.stringify(source, null, 1).replaceAll("\n", "\r\n")}\r\n`;
  for (const form of [source, text, JSON.stringify(source)]) expect(fromOpenAIMessages(form)).toEqual(plain);
});

test("a saved conversation gives its system prompt and its current branch", async () => {
  const chat = new Conversation(scriptedEngine(["Gone", "Here"]), { system: "Be brief." });
  await chat.send("Lose it");
  await chat.edit(chat.messages[0].id, "Find it");
  expect(fromOpenAIMessages(JSON.stringify(chat))).toEqual(plain);
});

test.each([
  ["[{role: 1}]", "INVALID_ARGUMENT", /not JSON/],
  ['{"messages":[]}\n{"messages":[]}', "INVALID_ARGUMENT", /fine-tuning data holds 2 chats/],
  [[shareGpt, shareGpt], "INVALID_ARGUMENT", /ShareGPT data holds 2 chats/],
  [[chatGpt, chatGpt], "INVALID_ARGUMENT", /ChatGPT export data holds 2 chats/],
  [[{ instruction: "Add", input: "1 2", output: "3" }], "UNSUPPORTED", /Alpaca/],
  [[{ uuid: "1", chat_messages: [] }], "UNSUPPORTED", /Claude export/],
  [{ conversations: [{ from: "observation", value: "3" }] }, "INVALID_ARGUMENT", /ShareGPT.*observation/],
  [{ system: 5, messages: [] }, "INVALID_ARGUMENT", /for system/],
  [{ contents: [] }, "UNSUPPORTED", /Gemini/],
  ['{"kvchat":1,"id":"c1"}\n{"version":"a"}', "UNSUPPORTED", /store log/],
  [{ title: "x" }, "INVALID_ARGUMENT", /title/],
  [null, "INVALID_ARGUMENT", /messages/],
  [[clean[1], { role: "user" }], "INVALID_ARGUMENT", /content of message 2/],
  [[{ role: "user", content: [{ type: "image_url" }] }], "UNSUPPORTED", /image_url/],
])("%j is refused by name", (source, code, message) => {
  expect(() => fromOpenAIMessages(source)).toThrow(failsWith(code, message));
});
