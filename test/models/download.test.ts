import { spawn } from "node:child_process";
import { randomBytes, randomUUID } from "node:crypto";
import { once } from "node:events";
import { existsSync, mkdirSync, readdirSync, readFileSync, statSync, utimesSync, writeFileSync } from "node:fs";
import { createServer, request as forward } from "node:http";
import { connect } from "node:net";
import { join } from "node:path";
import { expect, test, vi } from "vitest";
import { pullModel } from "../../src";
import { failsWith } from "../support/engines";
import { idOf, listen, sendRange, serveHub } from "../support/hub";
import { cli } from "../support/processes";

const weights = randomBytes(400_000);
const source = "hf:me/model";

async function setUp() {
  const hub = await serveHub({ "m.gguf": weights });
  const folder = join(hub.cache, "models--me--model");
  const ranges = () => hub.requests.filter(({ pathname }) => pathname.endsWith(".gguf")).map(({ range }) => range);
  return { hub, folder, ranges, partial: join(folder, "kvchat/partial", idOf(weights)) };
}

const expectWhole = async (pulling) => expect(idOf(readFileSync(await pulling))).toBe(idOf(weights));

test("a transfer that keeps breaking off goes on each time from where it was", async () => {
  const { hub, ranges } = await setUp();
  hub.send = (...exchange) => sendRange(...exchange, 40_000);
  const fractions = [];
  await expectWhole(pullModel(source, { onProgress: ({ fraction }) => fractions.push(fraction) }));
  expect(ranges()).toEqual([undefined, ...Array.from({ length: 9 }, (_, index) => `bytes=${40_000 * (index + 1)}-`)]);
  expect(fractions).toEqual(fractions.toSorted());
});

test("so does one that stalls, is refused for a while, or comes from a server that ignores ranges", async () => {
  const { hub, ranges } = await setUp();
  vi.stubEnv("HF_HUB_DOWNLOAD_TIMEOUT", "0.3");
  const answers = [
    (...exchange) => sendRange(...exchange, 300_000, () => {}),
    (_bytes, _request, response) => response.writeHead(503).end(),
    (_bytes, _request, response) => response.writeHead(429).end(),
    (bytes, _request, response) => response.end(bytes),
  ];
  hub.send = (...exchange) => answers.shift()(...exchange);
  await expectWhole(pullModel(source));
  expect(ranges()).toEqual([undefined, ...Array(3).fill("bytes=300000-")]);
});

test("each kill leaves the same one partial file, which the next process finishes", async () => {
  const { hub, folder, ranges, partial } = await setUp();
  hub.send = (...exchange) => sendRange(...exchange, 150_000, () => {});
  for (const size of [150_000, 300_000]) {
    const child = spawn(process.execPath, [cli, "models", "pull", source], { stdio: "ignore" });
    await vi.waitFor(() => expect(statSync(partial).size).toBe(size), { timeout: 60_000 });
    await Promise.all([once(child, "exit"), child.kill("SIGKILL")]);
  }
  await expectWhole(pullModel(source));
  expect(ranges()).toEqual([undefined, "bytes=150000-", "bytes=300000-"]);
  expect(readdirSync(folder, { recursive: true }).filter((name) => /incomplete|partial./.test(name))).toEqual([]);
});

test("a damaged download is refused and not kept; a damaged partial file is fetched again", async () => {
  const { hub, folder, partial } = await setUp();
  for (const damage of [(bytes) => bytes.fill(1, 0, 9), (bytes) => Buffer.concat([bytes, bytes])]) {
    hub.send = (bytes, _request, response) => response.end(damage(bytes));
    await expect(pullModel(source)).rejects.toEqual(failsWith("DOWNLOAD_FAILED", /damaged/));
    expect([readdirSync(join(folder, "blobs")), existsSync(partial)]).toEqual([[], false]);
  }
  hub.send = sendRange;
  writeFileSync(partial, Buffer.alloc(1000));
  await expectWhole(pullModel(source));
});

test("downloads of one file at once all succeed", async () => {
  const { hub } = await setUp();
  hub.send = (...exchange) => sendRange(...exchange, 100_000 + 30_000 * (hub.requests.length % 3));
  await Promise.all([1, 2, 3].map(() => expectWhole(pullModel(source))));
});

test("an abort ends the wait between attempts", async () => {
  const { hub } = await setUp();
  hub.send = (_bytes, _request, response) => response.writeHead(500).end();
  await expect(pullModel(source, { signal: AbortSignal.timeout(400) })).rejects.toEqual(failsWith("ABORTED"));
});

test("old unfinished files of kvchat's go, and another tool's stay", async () => {
  const { folder } = await setUp();
  const blobs = join(folder, "blobs");
  mkdirSync(blobs, { recursive: true });
  const [old, recent, foreign] = [`a.${randomUUID()}.incomplete`, `b.${randomUUID()}.incomplete`, "c.incomplete"];
  for (const name of [old, recent, foreign]) writeFileSync(join(blobs, name), "x");
  for (const name of [old, foreign]) utimesSync(join(blobs, name), 1, 1);
  await pullModel(source);
  expect(readdirSync(blobs).filter((name) => name.endsWith(".incomplete"))).toEqual([recent, foreign]);
});

test("a gated file is explained, and the saved token opens it but does not follow a redirect", async () => {
  const { hub } = await setUp();
  const seen = [];
  const storage = await listen(
    createServer((request, response) => {
      seen.push(request.headers.authorization);
      response.end(weights);
    }),
  );
  hub.send = (_bytes, { headers }, response) =>
    response.writeHead(headers.authorization === "Bearer hf_saved" ? 302 : 401, { location: storage }).end();
  await expect(pullModel(source)).rejects.toEqual(
    failsWith("NOT_FOUND", /gated \(401\)\. Accept its terms.*hf auth login/),
  );
  writeFileSync(join(process.env.HF_HOME, "token"), "\uFEFFhf_saved\r\n");
  await expectWhole(pullModel(source));
  expect(seen).toEqual([undefined]);
});

test("requests go through the proxy that the environment names", async () => {
  const { hub } = await setUp();
  let relayed = 0;
  const proxy = createServer((request, response) => {
    relayed++;
    const relay = (answer) => answer.pipe(response.writeHead(answer.statusCode, answer.headers));
    request.pipe(forward(hub.url + new URL(request.url).pathname, relay));
  }).on("connect", (_request, client) => {
    relayed++;
    const upstream = connect(new URL(hub.url).port, "127.0.0.1", () => client.write("HTTP/1.1 200 OK\r\n\r\n"));
    for (const socket of [client, upstream]) socket.on("error", () => {});
    client.pipe(upstream).pipe(client);
  });
  vi.stubEnv("http_proxy", await listen(proxy));
  vi.stubEnv("no_proxy", "");
  await expectWhole(pullModel(source));
  expect(relayed).toBeGreaterThan(0);
});
