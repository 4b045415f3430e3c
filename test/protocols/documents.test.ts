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

test.each([
  ["[{role: 1}]", "INVALID_ARGUMENT", /not JSON/],
  ['{"messages":[]}\n{"messages":[]}', "INVALID_ARGUMENT", /role of message 1/],
  [[clean[1], { role: "user" }], "INVALID_ARGUMENT", /content of message 2/],
  [[{ role: "user", content: [{ type: "image_url" }] }], "UNSUPPORTED", /image_url/],
])("%j is refused by name", (source, code, message) => {
  expect(() => fromOpenAIMessages(source)).toThrow(failsWith(code, message));
});
