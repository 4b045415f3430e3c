import { spawn } from "node:child_process";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { createServer } from "node:net";
import { join } from "node:path";
import { HumanMessage } from "@langchain/core/messages";
import { Pool } from "pg";
import { createClient, createCluster, createSentinel } from "redis";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { Conversation, memoryStore } from "../../src";
import { KvchatMessageHistory } from "../../src/adapters/langchain";
import { postgresStore } from "../../src/stores/postgres";
import { redisStore } from "../../src/stores/redis";
import { scriptedEngine, storeConformance } from "../../src/testing";
import { failsWith, temporaryFolder } from "../support/engines";
import { uniqueName } from "../support/services";

const { KVCHAT_TEST_POSTGRES: postgres, KVCHAT_TEST_REDIS: redis } = process.env;
const engine = scriptedEngine([]);
const hello = { role: "user", content: "hello" };

async function freePort() {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address();
  await once(server.close(), "close");
  return port;
}

/** A Redis server of the test's own, and a client of it. */
async function startRedis(settings = [], ...flags) {
  const [folder, port] = [temporaryFolder(), await freePort()];
  writeFileSync(join(folder, "redis.conf"), ["bind 127.0.0.1", `port ${port}`, ...settings].join("\n"));
  const server = spawn("redis-server", ["redis.conf", ...flags], { cwd: folder, stdio: "ignore" });
  const socket = { host: "127.0.0.1", port };
  const admin = await createClient({ socket })
    .on("error", () => {})
    .connect();
  onTestFinished(async () => {
    admin.destroy();
    server.kill("SIGKILL");
    await once(server, "exit");
  });
  return { socket, admin };
}

async function expectConformance(client) {
  onTestFinished(() => client.destroy());
  const checks = storeConformance(() => redisStore(client, { keyPrefix: uniqueName() }), { expiry: false });
  for (const { run } of checks) await expect(run()).resolves.toBeUndefined();
}

describe.runIf(redis)("Redis", () => {
  test("a cluster's client works", async () => {
    const bus = `cluster-port ${await freePort()}`;
    const { socket, admin } = await startRedis(["cluster-enabled yes", "cluster-announce-ip 127.0.0.1", bus]);
    await admin.sendCommand(["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]);
    await vi.waitFor(async () => expect(await admin.clusterInfo()).toMatch(/cluster_state:ok/), 10_000);
    await expectConformance(await createCluster({ rootNodes: [{ socket }] }).connect());
  });

  test("a sentinel's client works", async () => {
    const { port } = (await startRedis()).socket;
    const { socket } = await startRedis([`sentinel monitor main 127.0.0.1 ${port} 1`], "--sentinel");
    await expectConformance(await createSentinel({ name: "main", sentinelRootNodes: [socket] }).connect());
  });

  test.each([
    ["log", /:\w{32}$/, 1],
    ["head", /:head$/, 2],
  ])("a conversation whose %s was evicted goes on", async (_name, evicted, length) => {
    const { admin } = await startRedis();
    const store = redisStore(admin);
    const history = new KvchatMessageHistory({ engine, store, id: "c1" });
    await history.addMessage(new HumanMessage("one"));
    await admin.del((await admin.keys("*")).find((key) => evicted.test(key)));
    await history.addMessage(new HumanMessage("two"));
    expect([(await history.getMessages()).length, (await store.list()).conversations.length]).toEqual([length, 1]);
    await history.clear();
    expect(await admin.keys("*")).toEqual([]);
  });

  test("a lost connection does not end the process", async () => {
    const { socket, admin } = await startRedis();
    const client = await createClient({ socket }).connect();
    onTestFinished(() => client.destroy());
    const chat = await Conversation.create(engine, { store: redisStore(client) });
    const reconnected = new Promise((resolve) => client.once("ready", resolve));
    await admin.sendCommand(["CLIENT", "KILL", "TYPE", "normal"]);
    await reconnected;
    expect(await chat.append(hello)).toHaveLength(1);
  });
});

test.runIf(postgres)("nor does a lost connection to PostgreSQL", async () => {
  const name = uniqueName();
  const [pool, admin] = [name, "admin"].map(
    (application_name) => new Pool({ connectionString: postgres, application_name }),
  );
  onTestFinished(() => Promise.all([pool.end(), admin.end()]));
  const chat = await Conversation.create(engine, { store: postgresStore(pool, { tablePrefix: name }) });
  await admin.query("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = $1", [name]);
  await vi.waitFor(() => expect(pool.totalCount).toBe(0));
  expect(await chat.append(hello)).toHaveLength(1);
});

test("a history gives up on a store that refuses every write", async () => {
  const history = new KvchatMessageHistory({
    engine,
    store: { ...memoryStore(), append: async () => false },
    id: "c1",
  });
  await expect(history.addMessage(new HumanMessage("one"))).rejects.toEqual(failsWith("CONFLICT"));
});
