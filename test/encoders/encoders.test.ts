import { Document } from "@langchain/core/documents";
import { embedMany, rerank } from "ai";
import OpenAI from "openai";
import { afterAll, beforeAll, expect, onTestFinished, test, vi } from "vitest";
import { Conversation, type Embedder, loadEmbedder, loadEngine, loadReranker, type Reranker, recall } from "../../src";
import { kvchatEmbedding, kvchatReranking } from "../../src/adapters/ai-sdk";
import { KvchatEmbeddings, KvchatRerank } from "../../src/adapters/langchain";
import { Context } from "../../src/llama";
import { startServer } from "../../src/server/server";
import { scriptedEngine } from "../../src/testing";
import references from "../fixtures/minilm-references.json";
import { failsWith } from "../support/engines";
import { words } from "../support/random";
import { randomModel } from "../support/random-model";
import { REAL_EMBEDDER, REAL_RERANKER } from "../support/real-model";

const { query, documents: scored } = references.ranking;
const documents = scored.map(({ text }) => text);
const dot = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);
let embedder: Embedder;
let reranker: Reranker;

beforeAll(async () => {
  [embedder, reranker] = [await loadEmbedder(REAL_EMBEDDER), await loadReranker(REAL_RERANKER)];
});
afterAll(() => Promise.all([embedder?.dispose(), reranker?.dispose()]));

test("all-MiniLM-L6-v2 has transformers' tokens and vectors, in a batch or alone", async () => {
  const onUsage = vi.fn();
  const together = await embedder.embed(
    references.embeddings.map(({ text }) => text),
    { onUsage },
  );
  expect(onUsage).toHaveBeenCalledWith(references.embeddings.reduce((sum, { tokens }) => sum + tokens, 0));
  for (const [index, { text, vector }] of references.embeddings.entries()) {
    expect(dot(together[index], vector)).toBeGreaterThan(0.997);
    expect(dot(together[index], together[index])).toBeCloseTo(1, 5);
    expect(dot((await embedder.embed([text]))[0], vector)).toBeGreaterThan(0.997);
  }
});

test("ms-marco-MiniLM-L6-v2 has transformers' scores", async () => {
  const ranked = await reranker.rank(query, documents);
  expect(ranked.map(({ document }) => document)).toEqual(
    scored.toSorted((a, b) => b.logit - a.logit).map(({ text }) => text),
  );
  for (const { index, score } of ranked)
    expect(Math.abs(Math.log(score / (1 - score)) - scored[index].logit)).toBeLessThan(0.15);
});

test("a text that is too long is an error that names it, or is cut off on request", async () => {
  const long = "cat ".repeat(2e6);
  await expect(embedder.embed(["a", long])).rejects.toEqual(
    failsWith("CONTEXT_OVERFLOW", /texts\[1\].*510 tokens.*truncate/),
  );
  const [cut, fitting] = [await embedder.embed([long], { truncate: true }), await embedder.embed(["cat ".repeat(510)])];
  expect(cut).toEqual(fitting);
  await expect(reranker.rank("a", [long])).rejects.toEqual(failsWith("CONTEXT_OVERFLOW", /documents\[0\]/));
  await expect(reranker.rank(long, ["a"])).rejects.toEqual(failsWith("CONTEXT_OVERFLOW", /The query/));
  expect(await reranker.rank(long, [long], { truncate: true })).toHaveLength(1);
  await expect(embedder.embed("a cat")).rejects.toEqual(failsWith("INVALID_ARGUMENT", /an array for texts/));
  expect([await embedder.embed([]), await reranker.rank("a", [])]).toEqual([[], []]);
});

test("a control token's spelling is text", async () => {
  const onUsage = vi.fn();
  await embedder.embed(["[SEP]"], { onUsage });
  expect(onUsage).toHaveBeenCalledWith(5);
});

test("calls share batches, a short one passes a long one, and signal, a full queue and dispose end them", async () => {
  const own = await loadEmbedder(REAL_EMBEDDER, { maxQueue: 9 });
  const batches = vi.spyOn(Context.prototype, "embedAll");
  onTestFinished(() => batches.mockRestore());
  await Promise.all(Array.from({ length: 10 }, (_, index) => own.embed([words(5, index)])));
  expect(batches).toHaveBeenCalledTimes(1);

  const [controller, many] = [new AbortController(), Array.from({ length: 3000 }, (_, index) => words(20, index))];
  const long = own.embed(many, { signal: controller.signal }).catch((error) => error);
  await vi.waitFor(() => expect(batches.mock.calls.length).toBeGreaterThan(1), { timeout: 10_000 });
  expect(await Promise.race([long, own.embed(["a"])])).toHaveLength(1);
  controller.abort();
  expect(await long).toEqual(failsWith("ABORTED"));

  const waiting = Array.from({ length: 11 }, () => own.embed(many).catch((error) => error.code));
  await own.dispose();
  expect(await Promise.all(waiting)).toEqual([...Array(10).fill("DISPOSED"), "QUEUE_FULL"]);
});

test("a model of the wrong kind is refused when it is loaded, and a chat model can embed", async () => {
  await expect(loadEmbedder(REAL_RERANKER)).rejects.toEqual(failsWith("INVALID_MODEL", /is a reranker/));
  await expect(loadReranker(REAL_EMBEDDER)).rejects.toEqual(failsWith("INVALID_MODEL", /not a reranker/));
  await expect(loadEngine(REAL_EMBEDDER)).rejects.toEqual(failsWith("INVALID_MODEL", /loadEmbedder/));
  for (const architecture of ["llama", "gemma3", "lfm2"]) {
    const causal = await loadEmbedder(await randomModel({ architecture }));
    const texts = ["a red door", "", words(200, 1), "seven ships"];
    const together = await causal.embed(texts);
    for (const [index, text] of texts.entries())
      expect(dot((await causal.embed([text]))[0], together[index])).toBeCloseTo(1, 3);
    await causal.dispose();
  }
});

test("the server and both adapters give the same vectors and order", async () => {
  const server = await startServer(undefined, { host: "127.0.0.1", port: 0, embedder, reranker });
  onTestFinished(server.drain);
  const client = new OpenAI({ baseURL: `${server.url}/v1`, apiKey: "none", maxRetries: 0 });
  const vectors = (await embedder.embed(documents)).map((vector) => [...vector]);
  for (const encoding_format of [undefined, "float"])
    expect(
      (await client.embeddings.create({ model: "m", input: documents, encoding_format })).data.map(
        ({ embedding }) => embedding,
      ),
    ).toEqual(vectors);
  expect((await embedMany({ model: kvchatEmbedding(embedder), values: documents })).embeddings).toEqual(vectors);
  expect(await new KvchatEmbeddings({ embedder }).embedDocuments(documents)).toEqual(vectors);
  await expect(client.embeddings.create({ model: "m", input: [[1, 2]] })).rejects.toMatchObject({
    status: 400,
    param: "input",
  });
  await expect(client.embeddings.create({ model: "m", input: "a", dimensions: 64 })).rejects.toMatchObject({
    param: "dimensions",
  });

  const best = (await reranker.rank(query, documents)).slice(0, 2).map(({ document }) => document);
  const { results } = await client.post("/rerank", { body: { query, documents, top_n: 2, return_documents: true } });
  expect(results.map(({ document }) => document.text)).toEqual(best);
  expect((await rerank({ model: kvchatReranking(reranker), query, documents, topN: 2 })).rerankedDocuments).toEqual(
    best,
  );
  const kept = await new KvchatRerank({ reranker, topN: 2 }).compressDocuments(
    documents.map((pageContent) => new Document({ pageContent })),
    query,
  );
  expect(kept.map(({ pageContent }) => pageContent)).toEqual(best);
});

test("recall takes an embedder, and finds a turn by its meaning", async () => {
  const chat = new Conversation(scriptedEngine(["Fine."], { contextSize: 300 }), {
    window: recall({ embed: embedder, maxTurns: 1 }),
  });
  const questions = [
    "My puppy is called Biscuit.",
    ...Array.from({ length: 20 }, (_, index) => `Invoice ${index} is due. ${words(20, index)}`),
  ];
  await chat.append(
    questions.flatMap((content) => [
      { role: "user", content },
      { role: "assistant", content: "Noted." },
    ]),
  );
  expect((await chat.send("What did I name the dog?")).window.recalled[0].content).toBe(questions[0]);
});
