import { once } from "node:events";
import { createServer, request } from "node:http";
import express from "express";
import { expect, onTestFinished, test } from "vitest";
import { createHandler } from "../../src/server";
import { failsWith, tinyEngine } from "../support/engines";
import { words } from "../support/random";

async function listen(listener) {
  const server = createServer(listener).listen(0, "127.0.0.1");
  await once(server, "listening");
  onTestFinished(() => void server.close().closeAllConnections());
  return `http://127.0.0.1:${server.address().port}`;
}

const answerTo = async (url, options) => (await once(request(url, options).end(), "response"))[0].resume();

test("mounted in an application, it takes owners from that application", async () => {
  const handler = createHandler(await tinyEngine(), { owner: async ({ headers }) => headers["x-user"] });
  const url = await listen(express().use(express.json()).use("/llm", handler));
  const body = JSON.stringify({ messages: [{ role: "user", content: words(50, 1) }], max_tokens: 1 });
  const post = (headers) =>
    fetch(`${url}/llm/v1/chat/completions`, {
      method: "POST",
      body,
      headers: { "content-type": "application/json", ...headers },
    });
  const isWarm = async (user) =>
    (await (await post({ "x-user": user })).json()).usage.prompt_tokens_details.cached_tokens > 40;
  expect([await isWarm("a"), await isWarm("b"), await isWarm("a"), (await post({})).status]).toEqual([
    false,
    false,
    true,
    401,
  ]);
  expect((await answerTo(`${url}/llm/health`, { headers: { host: "app.example" } })).statusCode).toBe(200);
});

test("with no way to tell callers apart, it answers only on loopback", async () => {
  const engine = await tinyEngine();
  const url = await listen(createHandler(engine));
  expect((await answerTo(`${url}/v1/models`, { headers: { host: "app.example" } })).statusCode).toBe(403);
  expect(
    (await fetch(`${url}/v1/embeddings`, { method: "POST", body: "{}" }).then((answer) => answer.json())).error.message,
  ).toMatch(/--embedder/);
  expect(() => createHandler(engine, { cors: ["*"] })).toThrow(failsWith("INVALID_ARGUMENT", /API keys/));
  expect(() => createHandler(engine, { cors: ["app.example"] })).toThrow(
    failsWith("INVALID_ARGUMENT", /an origin such as/),
  );
  expect(() => createHandler(undefined)).toThrow(failsWith("INVALID_ARGUMENT", /engine/));
});

test.each([[[]], [["key"]]])(
  "with the keys %j, local and listed pages pass a preflight, and no others",
  async (apiKeys) => {
    const url = await listen(createHandler(await tinyEngine(), { apiKeys, cors: ["HTTPS://App.Example:443/"] }));
    const asks = { "access-control-request-method": "POST", "access-control-request-headers": "authorization" };
    const allowed = [];
    for (const origin of ["http://localhost:5173", "https://app.example", "https://other.example", "null"]) {
      const { statusCode, headers } = await answerTo(`${url}/v1/chat/completions`, {
        method: "OPTIONS",
        headers: { origin, ...asks },
      });
      allowed.push(
        statusCode === 204 &&
          headers["access-control-allow-origin"] === origin &&
          headers["access-control-allow-headers"],
      );
    }
    expect(allowed).toEqual(["authorization", "authorization", false, false]);
    const { headers } = await answerTo(`${url}/v1/nothing`, { headers: { origin: "https://app.example" } });
    expect(headers["access-control-allow-origin"]).toBe("https://app.example");
  },
);
