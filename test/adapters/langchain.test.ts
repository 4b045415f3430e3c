import { ContextOverflowError } from "@langchain/core/errors";
import { AIMessage, HumanMessage, SystemMessage } from "@langchain/core/messages";
import { RunnableWithMessageHistory } from "@langchain/core/runnables";
import { tool } from "@langchain/core/tools";
import { createAgent, providerStrategy } from "langchain";
import { expect, test } from "vitest";
import { z } from "zod";
import { Conversation, memoryStore, truncateHead } from "../../src";
import { ChatKvchat, KvchatMessageHistory } from "../../src/adapters/langchain";
import { scriptedEngine } from "../../src/testing";
import { temporaryFolder, tinyEngine } from "../support/engines";
import { runNode } from "../support/processes";
import { words } from "../support/random";
import { leftOnDisk } from "../support/remains";
import { CALL, scriptedModel } from "../support/scripted-model";
import { ANSWER, expectWarm, LOOP } from "../support/tool-loop";

test("invokes and streams, and stays warm when the client drops the reasoning", async () => {
  const { engine, say } = await scriptedModel();
  const model = new ChatKvchat({ engine });
  say("<think>\nA greeting.\n</think>\n\nHello there, how are you doing on this fine day?", "Fine thanks");
  const messages = [new SystemMessage("Be brief."), new HumanMessage("hi")];
  const first = await model.invoke(messages);
  expect(first).toMatchObject({
    content: expect.stringMatching(/^Hello/),
    additional_kwargs: { reasoning_content: expect.stringContaining("greeting") },
  });
  await engine.idle();
  const chunks = [];
  for await (const chunk of await model.stream([...messages, new AIMessage(first.content), new HumanMessage("good")]))
    chunks.push(chunk);
  const { content, usage_metadata: usage } = chunks.reduce((whole, chunk) => whole.concat(chunk));
  expect([content, chunks.length > 2]).toEqual(["Fine thanks", true]);
  expect(usage.input_tokens - usage.input_token_details.cache_read).toBeLessThan(12);
});

test("binds tools, and takes their results", async () => {
  const { engine, watch, say } = await scriptedModel();
  const weather = tool(({ city }) => `${city} is cold`, { name: "weather", schema: z.object({ city: z.string() }) });
  const model = new ChatKvchat({ engine }).bindTools([weather]);
  say(CALL, "Cold.");
  const question = new HumanMessage("Weather?");
  const calling = await model.invoke([question]);
  expect(calling.tool_calls).toMatchObject([{ name: "weather", args: { city: "Oslo" } }]);
  expect((await model.invoke([question, calling, await weather.invoke(calling.tool_calls[0])])).content).toBe("Cold.");
  expect(engine.tokenizer.decode(watch.draws.at(-1).tokens)).toContain("Oslo is cold");
});

test("gives structured output without needing tools", async () => {
  const model = new ChatKvchat({ engine: await tinyEngine(), settings: { seed: 1 } });
  const schema = z.object({ cold: z.boolean() });
  expect(await model.withStructuredOutput(schema).invoke("Cold?")).toEqual({ cold: expect.any(Boolean) });
  expect(await model.withStructuredOutput(z.toJSONSchema(schema), { includeRaw: true }).invoke("Cold?")).toMatchObject({
    raw: { type: "ai" },
    parsed: { cold: expect.any(Boolean) },
  });
});

test("keeps a message history in a kvchat store", async () => {
  const { engine, say } = await scriptedModel();
  const store = memoryStore();
  const historyOf = (id) => new KvchatMessageHistory({ engine, store, id, owner: "u" });
  const chain = new RunnableWithMessageHistory({ runnable: new ChatKvchat({ engine }), getMessageHistory: historyOf });
  say("One", "Two");
  for (const text of ["a", "b"]) await chain.invoke([new HumanMessage(text)], { configurable: { sessionId: "s" } });
  await Promise.all(["c", "d"].map((text) => historyOf("s").addUserMessage(text)));
  const { messages } = await Conversation.open(engine, { store, id: "s", owner: "u" });
  expect(messages.map(({ content }) => content).join()).toMatch(/^a,One,b,Two,(c,d|d,c)$/);
  await historyOf("s").clear();
  expect(await historyOf("s").getMessages()).toEqual([]);
});

test("as a module, it extends the module build of LangChain", async () => {
  const source = `import { ChatKvchat } from "kvchat/langchain"; import { BaseChatModel } from "@langchain/core/language_models/chat_models";
    console.log(ChatKvchat.prototype instanceof BaseChatModel)`;
  expect((await runNode(["--input-type=module", "-e", source])).stdout).toBe("true\n");
});

test("a call's settings leave a bound schema and owner in force", async () => {
  const engine = scriptedEngine(['{"ok":true}']);
  const model = new ChatKvchat({ engine }).withStructuredOutput(z.object({ ok: z.boolean() }));
  await model.withConfig({ owner: "u42" }).invoke("hi", { settings: { seed: 3 } });
  expect(engine.requests[0]).toMatchObject({ owner: "u42", schema: { type: "object" }, options: { seed: 3 } });
});

test("a long history is LangChain's overflow error, unless there is a window", async () => {
  const engine = await tinyEngine({ contextSize: 128 });
  const messages = Array.from({ length: 41 }, (_, n) => new (n % 2 ? AIMessage : HumanMessage)(`text ${n}`));
  const error = await new ChatKvchat({ engine }).invoke(messages).catch((thrown) => thrown);
  expect([ContextOverflowError.isInstance(error), error.code]).toEqual([true, "CONTEXT_OVERFLOW"]);
  const model = new ChatKvchat({ engine, window: truncateHead(), settings: { maxTokens: 2 } });
  expect((await model.invoke(messages)).response_metadata.omitted_messages).toBeGreaterThan(30);
});

test("clearing a history erases what the model cached for its session, and no other session's", async () => {
  const dir = temporaryFolder();
  const engine = await tinyEngine({ cache: { dir } });
  const model = new ChatKvchat({ engine, settings: { maxTokens: 2 } });
  for (const [sessionId, text] of Object.entries({ c1: "SECRET", c2: "PUBLIC" }))
    await model.invoke(text, { configurable: { owner: "u", sessionId } });
  await engine.idle();
  await new KvchatMessageHistory({ engine, store: memoryStore(), id: "c1", owner: "u" }).clear();
  expect(leftOnDisk(dir, engine).match(/SECRET|PUBLIC/g)).toEqual(["PUBLIC"]);
});

test("LangGraph's agent finishes a warm tool loop", async () => {
  const { engine, say } = await scriptedModel();
  say(...LOOP);
  const weather = tool(({ city }) => `${city}: minus three`, {
    name: "weather",
    schema: z.object({ city: z.string() }),
  });
  const agent = createAgent({ model: new ChatKvchat({ engine }), tools: [weather], systemPrompt: words(300, 1) });
  const { messages } = await agent.invoke({ messages: [{ role: "user", content: "Weather?" }] });
  const usages = messages.flatMap(({ usage_metadata }) => usage_metadata ?? []);
  expect(messages.at(-1).text.trim()).toBe(ANSWER);
  expectWarm(usages.map((usage) => ({ prompt: usage.input_tokens, cached: usage.input_token_details.cache_read })));
});

test("an agent's event stream keeps a call that follows text, and its providerStrategy holds the reply to the schema", async () => {
  const engine = scriptedEngine([
    { text: "One moment.", toolCalls: [{ name: "weather", arguments: '{"city": "Oslo"}' }] },
    "Cold.",
    '{"ok": true}',
  ]);
  const weather = tool(() => "minus three", { name: "weather", schema: z.object({ city: z.string() }) });
  const input = { messages: [{ role: "user", content: "Weather?" }] };
  const run = await createAgent({ model: new ChatKvchat({ engine }), tools: [weather] }).streamEvents(input, {
    version: "v3",
  });
  for await (const message of run.messages) for await (const _piece of message.text);
  expect((await run.output).messages.map(({ text }) => text)).toEqual([
    "Weather?",
    "One moment.",
    "minus three",
    "Cold.",
  ]);

  const responseFormat = providerStrategy(z.object({ ok: z.boolean() }));
  const { structuredResponse } = await createAgent({ model: new ChatKvchat({ engine }), responseFormat }).invoke(input);
  expect([structuredResponse, engine.requests[2].schema.required]).toEqual([{ ok: true }, ["ok"]]);
});

test("settings may stand beside the engine, and LangChain's cache keeps engines and settings apart", async () => {
  const [one, other] = [scriptedEngine(["a b c d", "e f g h"]), scriptedEngine(["other"])];
  const ask = async (fields) => (await new ChatKvchat({ cache: true, ...fields }).invoke("Hello")).text;
  const answers = [];
  for (const fields of [
    { engine: one, maxTokens: 3 },
    { engine: one, maxTokens: 3 },
    { engine: other, maxTokens: 3 },
    { engine: one, maxTokens: 2 },
  ])
    answers.push(await ask(fields));
  expect(answers).toEqual(["a b c", "a b c", "other", "e f"]);
});
