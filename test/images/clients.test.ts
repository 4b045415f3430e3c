import Anthropic from "@anthropic-ai/sdk";
import { generateText } from "ai";
import { expect, test } from "vitest";
import { Conversation, fromOpenAIMessages, toOpenAIMessages } from "../../src";
import { kvchat } from "../../src/adapters/ai-sdk";
import { ChatKvchat } from "../../src/adapters/langchain";
import { failsWith, short } from "../support/engines";
import { asking, dataUrl, noise, randomProjector } from "../support/pictures";
import { model, serve } from "../support/serve";

const [bytes, text] = [noise(1), "What is it?"];
const [url, base64] = [dataUrl(bytes), bytes.toString("base64")];
const user = (content) => ({ role: "user", content });

async function setUp() {
  const server = await serve({ projector: await randomProjector("qwen2vl_merger"), chatTemplate: "chatml" });
  return { ...server, anthropic: new Anthropic({ baseURL: server.url, apiKey: "none", maxRetries: 0 }) };
}

test("every interface makes the same prompt of an image", async () => {
  const { engine, client, anthropic, watch } = await setUp();
  const langChain = new ChatKvchat({ engine, settings: { maxTokens: 1 } });
  const chatParts = [
    { type: "image_url", image_url: { url } },
    { type: "text", text },
  ];
  const source = { type: "base64", media_type: "image/png", data: base64 };
  await new Conversation(engine).send(asking(url, text), { maxTokens: 1 });
  await client.chat.completions.create({ model, max_tokens: 1, messages: [user(chatParts)] });
  await client.responses.create({
    model,
    max_output_tokens: 1,
    input: [
      user([
        { type: "input_image", image_url: url },
        { type: "input_text", text },
      ]),
    ],
  });
  await anthropic.messages.create({
    model,
    max_tokens: 1,
    messages: [
      user([
        { type: "image", source },
        { type: "text", text },
      ]),
    ],
  });
  await generateText({
    model: kvchat(engine),
    maxOutputTokens: 1,
    messages: [
      user([
        { type: "image", image: bytes },
        { type: "text", text },
      ]),
    ],
  });
  await langChain.invoke([user(chatParts)]);
  await langChain.invoke([
    user([
      { type: "image", data: base64, mimeType: "image/png" },
      { type: "text", text },
    ]),
  ]);
  expect(watch.draws.map(({ tokens }) => tokens)).toEqual(Array(7).fill(watch.draws[0].tokens));
  expect(watch.draws[0].tokens.some((token) => token < 0)).toBe(true);
});

test("whole histories that differ only in an image are told apart, and a stored response keeps its image", async () => {
  const { client, watch } = await setUp();
  const ask = (image) =>
    client.responses.create({
      model,
      max_output_tokens: 2,
      input: [user([{ type: "input_image", image_url: dataUrl(image) }])],
    });
  const [first, other] = [await ask(bytes), await ask(noise(2))];
  expect(other.usage.input_tokens_details.cached_tokens).toBeLessThan(other.usage.input_tokens - 24);
  const next = await client.responses.create({
    model,
    max_output_tokens: 1,
    previous_response_id: first.id,
    input: text,
  });
  expect(next.usage.input_tokens_details.cached_tokens).toBeGreaterThanOrEqual(first.usage.input_tokens);
  expect(watch.draws.at(-1).tokens.subarray(0, watch.draws[0].tokens.length)).toEqual(watch.draws[0].tokens);
});

test("a tool's result may be an image, and a text attachment is text", async () => {
  const { anthropic, client, engine, watch } = await setUp();
  const screenshot = { type: "image", source: { type: "base64", media_type: "image/png", data: base64 } };
  const call = { role: "assistant", content: [{ type: "tool_use", id: "a", name: "look", input: {} }] };
  const messages = [user(text), call, user([{ type: "tool_result", tool_use_id: "a", content: [screenshot] }])];
  await anthropic.messages.create({ model, max_tokens: 1, messages });
  expect(watch.draws[0].tokens.some((token) => token < 0)).toBe(true);
  const file = { type: "file", file: { file_data: `data:text/csv;base64,${btoa("\xEF\xBB\xBFtea,4")}` } };
  await client.chat.completions.create({ model, max_tokens: 1, messages: [user([file])] });
  expect(engine.tokenizer.decode(watch.draws[1].tokens)).toContain("user\ntea,4");
});

test("no address is fetched, and a PDF is refused by name", async () => {
  const { client, engine, url: server } = await setUp();
  const send = (part) => client.chat.completions.create({ model, messages: [user([part])] });
  await expect(send({ type: "image_url", image_url: { url: `${server}/health` } })).rejects.toThrow(
    /no address is fetched/,
  );
  await expect(send({ type: "file", file: { file_data: "data:application/pdf;base64,AAAA" } })).rejects.toThrow(
    /application\/pdf/,
  );
  const messages = [user([{ type: "image", image: new URL(`${server}/health`) }])];
  await expect(generateText({ model: kvchat(engine), messages })).rejects.toEqual(
    failsWith("INVALID_ARGUMENT", /no address/),
  );
});

test("plain messages keep their images", async () => {
  const chat = new Conversation((await setUp()).engine);
  await chat.send(asking(bytes), short);
  expect(fromOpenAIMessages(JSON.stringify(toOpenAIMessages(chat)))[0].parts).toEqual(chat.messages[0].parts);
});
