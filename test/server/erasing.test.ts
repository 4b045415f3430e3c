import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { expect, test, vi } from "vitest";
import { fileStore, memoryStore } from "../../src";
import { folderBlobs } from "../../src/kv/blobs/folder";
import { temporaryFolder } from "../support/engines";
import { words } from "../support/random";
import { filesUnder, leftOnDisk, watchMemory } from "../support/remains";
import { CALL } from "../support/scripted-model";
import { model, serve } from "../support/serve";

const SECRET = /SECRET/;
const card = "My card is SECRET4242";

async function setUp(storeOptions = {}, blobsFor = (blobs) => blobs) {
  const folder = temporaryFolder();
  const store = fileStore(join(folder, "responses"), storeOptions);
  const served = await serve({ parallel: 1, cache: { blobs: blobsFor(folderBlobs(join(folder, "kv"), 1e9)) } }, [], {
    store,
  });
  const { engine, client, watch } = served;
  const inMemory = watchMemory(engine);
  const left = () => engine.idle().then(() => leftOnDisk(folder, engine) + inMemory());
  const ask = (input, previous = undefined, more = {}) =>
    client.responses.create({ model, input, previous_response_id: previous?.id, max_output_tokens: 40, ...more });
  return { ...served, folder, store, left, ask, shown: () => engine.tokenizer.decode(watch.draws.at(-1).tokens) };
}

test("DELETE leaves nothing of a response, and those that continue it go on without it", async () => {
  const { client, folder, left, ask, shown } = await setUp();
  const first = await ask("#one#");
  const second = await ask(card, first, { instructions: "You serve Ms SECRETSON." });
  const third = await ask("#three#", second);
  await ask("Not stored", third, { store: false });
  expect(await left()).toMatch(SECRET);
  await client.responses.delete(second.id);
  expect(await left()).not.toMatch(SECRET);
  const fourth = await ask("#four#", third);
  expect(shown().match(/#\w+#|SECRET/g)).toEqual(["#one#", "#three#", "#four#"]);
  for (const { id } of [first, fourth, third]) await client.responses.delete(id);
  expect(filesUnder(folder)).toEqual([]);
});

test("a chat that opens alike keeps its own KV state on disk", async () => {
  const { client, left, ask } = await setUp();
  const opening = [
    { role: "user", content: words(100, 1) },
    { role: "assistant", content: "Read." },
  ];
  await ask([...opening, { role: "user", content: "Mine is PUBLIC" }]);
  const doomed = await ask([...opening, { role: "user", content: card }]);
  await left();
  await client.responses.delete(doomed.id);
  expect(await left()).toSatisfy((text) => !SECRET.test(text) && text.includes("PUBLIC"));
});

test("nor does the text stay in the memory of a process that read it from disk for a chat that opens alike", async () => {
  const { folder, store, engine, ask } = await setUp();
  const opening = [
    { role: "user", content: words(100, 1) },
    { role: "assistant", content: "Read." },
  ];
  const doomed = await ask([...opening, { role: "user", content: card }]);
  await engine.dispose();
  const later = await serve({ cache: { dir: join(folder, "kv") } }, [], { store });
  const cached = async (content) =>
    (
      await later.client.responses.create({
        model,
        input: [...opening, { role: "user", content }],
        max_output_tokens: 1,
      })
    ).usage.input_tokens_details.cached_tokens;
  const common = await cached("Mine is PUBLIC");
  await later.client.responses.delete(doomed.id);
  expect([common > 100, (await cached(card)) - common]).toEqual([true, expect.toBeOneOf([0, 1])]);
});

test("a branch that has expired leaves a chain that goes on", async () => {
  const { folder, engine, ask, shown } = await setUp({ ttlMs: 700 });
  let last = await ask("#first#");
  await ask(card, last);
  for (let turn = 0; turn < 5; turn++) last = await setTimeout(200).then(() => ask("more", last));
  expect(shown()).toMatch(/#first#/);
  await vi.waitFor(() => expect(leftOnDisk(join(folder, "responses"), engine)).not.toMatch(SECRET));
});

test("a deleted call takes its result along, and a deleted result its call", async () => {
  for (const doomed of [0, 1]) {
    const { client, say, ask, shown } = await setUp();
    say(CALL, "It is cold.");
    const chain = [
      await ask("Weather?", undefined, { tools: [{ type: "function", name: "weather" }], max_output_tokens: 200 }),
    ];
    chain.push(
      await ask([{ type: "function_call_output", call_id: chain[0].output[0].call_id, output: "minus" }], chain[0]),
    );
    chain.push(await ask("Thanks", chain[1]));
    await client.responses.delete(chain[doomed].id);
    await ask("Bye", chain[2]);
    expect(shown().match(/Weather\?|Oslo|minus|is cold|Thanks/g)).toEqual([doomed ? "Weather?" : "is cold", "Thanks"]);
  }
});

test("with a dead cache the response is gone all the same, and a second DELETE finishes the job", async () => {
  let isDown = false;
  const flaky = (blobs) => ({
    ...blobs,
    delete: (keys) => (isDown ? Promise.reject(new Error("down")) : blobs.delete(keys)),
  });
  const { client, folder, engine, left, ask } = await setUp({}, flaky);
  const { id } = await ask(card);
  await left();
  isDown = true;
  await expect(client.responses.delete(id)).rejects.toMatchObject({
    status: 503,
    message: expect.stringMatching(/again/),
  });
  await expect(client.responses.retrieve(id)).rejects.toMatchObject({ status: 404 });
  expect(leftOnDisk(join(folder, "responses"), engine)).not.toMatch(SECRET);
  isDown = false;
  await client.responses.delete(id);
  expect(filesUnder(folder)).toEqual([]);
});

test("an expired response leaves nothing either", async () => {
  const { folder, left, ask } = await setUp({ ttlMs: 800 });
  await ask("more", await ask(card, undefined, { instructions: card }));
  expect(await left()).toMatch(SECRET);
  await vi.waitFor(async () => expect([filesUnder(folder), SECRET.test(await left())]).toEqual([[], false]), 5000);
});

test("a response that 0.1.0 stored goes on, and is deleted", async () => {
  const { client, store, left, ask, shown } = await setUp();
  const old = { id: "resp_old", object: "response", output: [] };
  const messages = [
    { role: "user", content: card },
    { role: "assistant", content: "Noted." },
  ];
  await store.append({ id: old.id }, null, { version: "1", data: { response: old, messages } });
  const [next] = await Promise.all([ask("#a#", old), ask("#b#", old)]);
  await ask("#c#", next);
  expect(shown().match(/#\w+#|SECRET/g)).toEqual(["SECRET", "#a#", "#c#"]);
  await client.responses.delete(old.id);
  expect(await left()).not.toMatch(SECRET);
});

test("one owner's large responses push out only that owner's", async () => {
  const { clientFor, url } = await serve({}, ["a", "b"], { store: memoryStore({ maxBytes: 1e6 }) });
  const ask = (key, metadata) =>
    clientFor(key).responses.create({ model, input: "hi", max_output_tokens: 1, metadata });
  const [modest, ...large] = [await ask("a")];
  for (let count = 0; count < 6; count++) large.push(await ask("b", { note: "x".repeat(300_000) }));
  expect((await clientFor("a").responses.retrieve(modest.id)).id).toBe(modest.id);
  await expect(clientFor("b").responses.retrieve(large[0].id)).rejects.toMatchObject({ status: 404 });
  expect((await fetch(`${url}/v1/responses/%`, { headers: { authorization: "Bearer a" } })).status).toBe(400);
});
