import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { setTimeout } from "node:timers/promises";
import { Conversation } from "../conversation/conversation";
import type { JsonObject } from "../core/json";
import { scriptedEngine } from "../engines/scripted";
import type { Store, StoredRecord, StoreOptions } from "../stores/store";
import { tool } from "../turn/tools/tool";

/** Makes an empty store. */
export type StoreFactory = (options: StoreOptions) => Store | Promise<Store>;

export interface ConformanceCheck {
  name: string;
  run(): Promise<void>;
}

const LIKE_SYNTAX = ["../up", "a/b\\c", "'; DROP TABLE x; --", "*", "null"];
const EASILY_CHANGED = ["nul\0", "lone \uD800", "lone \uD801", "😀", "A", "a", "a ", "x".repeat(256)];
const AWKWARD = [...LIKE_SYNTAX, ...EASILY_CHANGED];
const TTL_MS = 1000;
/** Longer than any file system's or database's clock takes to tick. */
const TICK_MS = 15;

const key = { id: "c1", owner: "u1" };
const record = (data: JsonObject = {}): StoredRecord => ({ version: randomUUID().replaceAll("-", ""), data });
const idsOf = async (store: Store, owner?: string): Promise<string[]> =>
  (await store.list({ owner })).conversations.map(({ id }) => id);

const checks: Record<string, (store: Store) => Promise<void>> = {
  async "appends only after the last version"(store) {
    const [first, second] = [record({ n: 1 }), record({ n: 2 })];
    assert.equal(await store.append(key, first.version, second), false);
    assert.deepEqual(await store.read(key), []);
    assert.equal(await store.append(key, null, first), true);
    assert.equal(await store.append(key, null, second), false);
    assert.equal(await store.append(key, first.version, second), true);
    assert.equal(await store.append(key, first.version, record()), false);
    assert.deepEqual(await store.read(key), [first, second]);
  },

  async "lets one of many racing writers win"(store) {
    const winners: StoredRecord[] = [];
    for (let round = 0; round < 5; round++) {
      const rivals = Array.from({ length: 8 }, (_, n) => record({ n }));
      const won = await Promise.all(rivals.map((rival) => store.append(key, winners.at(-1)?.version ?? null, rival)));
      assert.equal(won.filter(Boolean).length, 1);
      winners.push(rivals[won.indexOf(true)]!);
    }
    assert.deepEqual(await store.read(key), winners);
  },

  async "returns any string, and keys in their order"(store) {
    const first = record({ zz: AWKWARD, b: "\uFEFF\r\n\u2028", a: "é".repeat(300_000) });
    await store.append(key, null, first);
    assert.equal(await store.append(key, first.version, record()), true);
    assert.equal(JSON.stringify((await store.read(key))[0]!.data), JSON.stringify(first.data));
  },

  async "treats ids and owners as data, and keeps owners apart"(store) {
    const keys = [
      ...AWKWARD.map((id) => ({ id, owner: undefined })),
      ...[...AWKWARD, ""].map((owner) => ({ id: "a", owner })),
    ];
    for (const [n, each] of keys.entries()) assert.equal(await store.append(each, null, record({ n })), true);
    for (const [n, each] of keys.entries()) assert.deepEqual((await store.read(each))[0]!.data, { n });
    assert.deepEqual((await idsOf(store)).sort(), AWKWARD.toSorted());
    assert.deepEqual(await idsOf(store, "null"), ["a"]);
    assert.equal(await store.delete({ id: "*", owner: "A" }), false);
  },

  async "lists in pages, the most recently written first"(store) {
    const first = record();
    await store.append(key, null, first);
    const others = Array.from({ length: 11 }, (_, n) => `other ${n}`);
    await Promise.all(others.map((id) => store.append({ ...key, id }, null, record())));
    await setTimeout(TICK_MS);
    await store.append(key, first.version, record());
    const pages = [await store.list({ owner: key.owner, limit: 4 })];
    while (pages.at(-1)!.cursor)
      pages.push(await store.list({ owner: key.owner, limit: 4, cursor: pages.at(-1)!.cursor }));
    const listed = pages.flatMap(({ conversations }) => conversations);
    assert.equal(pages.length, 3);
    const [latest, ...earlier] = listed.map(({ id }) => id);
    assert.deepEqual([latest, earlier.sort()], [key.id, others.sort()]);
    assert.ok(listed.every(({ updatedAt }, i) => updatedAt <= (listed[i - 1]?.updatedAt ?? Date.now() + TTL_MS)));
  },

  async "deletes, and refuses a writer from before the deletion"(store) {
    const [old, fresh] = [record(), record()];
    await store.append(key, null, old);
    assert.deepEqual([await store.delete(key), await store.delete(key)], [true, false]);
    assert.deepEqual([await store.read(key), await idsOf(store, key.owner)], [[], []]);
    assert.equal(await store.append(key, null, fresh), true);
    assert.equal(await store.append(key, old.version, record()), false);
    assert.deepEqual(await store.read(key), [fresh]);
  },

  async "replaces a log only after its last version, if it can"(store) {
    if (!store.replace) return;
    const [first, second, whole, next] = [record({ n: 1 }), record({ n: 2 }), record({ n: 3 }), record({ n: 4 })];
    assert.equal(await store.replace(key, first.version, whole), false);
    await store.append(key, null, first);
    await store.append(key, first.version, second);
    assert.equal(await store.replace(key, first.version, whole), false);
    assert.equal(await store.replace(key, second.version, whole), true);
    assert.equal(await store.append(key, second.version, next), false);
    assert.equal(await store.append(key, whole.version, next), true);
    assert.deepEqual([await store.read(key), await idsOf(store, key.owner)], [[whole, next], [key.id]]);
  },

  async "lets one win of writers that race to replace and to append"(store) {
    let log = [record()];
    await store.append(key, null, log[0]!);
    for (let round = 0; round < 6 && store.replace; round++) {
      const rivals = Array.from({ length: 6 }, (_, n) => ({
        own: record({ n }),
        replaces: n % 2 === 0 || round % 2 === 0,
      }));
      const previous = log.at(-1)!.version;
      const won = await Promise.all(
        rivals.map(({ own, replaces }) => store[replaces ? "replace" : "append"]?.(key, previous, own)),
      );
      assert.equal(won.filter(Boolean).length, 1);
      const { own, replaces } = rivals[won.indexOf(true)]!;
      log = replaces ? [own] : [...log, own];
      assert.deepEqual(await store.read(key), log);
    }
  },

  async "knows the last version, if it can"(store) {
    if (!store.isLatest) return;
    const [first, second] = [record(), record()];
    const answers = [await store.isLatest(key, first.version)];
    await store.append(key, null, first);
    await store.append(key, first.version, second);
    answers.push(await store.isLatest(key, first.version), await store.isLatest(key, second.version));
    await store.delete(key);
    assert.deepEqual([...answers, await store.isLatest(key, second.version)], [false, false, true, false]);
  },

  async "holds a conversation with calls, branches and state, between two writers"(store) {
    const calling = { reasoning: "hm", toolCalls: [{ name: "ask", arguments: { z: 1, a: 2 } }] };
    const engine = scriptedEngine([calling, "one", "two", "three"]);
    const location = { store, ...key, tools: [tool({ name: "ask" })] };
    const chat = await Conversation.create(engine, { ...location, system: "s" });
    chat.state.cart = [1];
    await chat.send(AWKWARD.join());
    const rival = await Conversation.open(engine, location);
    await rival.answer([{ callId: rival.pendingToolCalls[0]!.id, result: 5 }]);
    await rival.regenerate();
    await chat.send("more");
    assert.deepEqual((await Conversation.open(engine, location)).toJSON(), chat.toJSON());
    assert.deepEqual([chat.branches().length, chat.messages.length, chat.state], [2, 4, { cart: [1] }]);
    await assert.rejects(Conversation.open(engine, { ...location, owner: "u2" }), { code: "NOT_FOUND" });
    await assert.rejects(Conversation.create(engine, location), { code: "CONFLICT" });
    await rival.clear();
    assert.deepEqual(
      (await store.read(key)).map(({ data }) => [data.system, data.state, data.messages]),
      [["s", { cart: [1] }, []]],
    );
  },
};

async function checkExpiry(store: Store): Promise<void> {
  const kept = { ...key, id: "kept" };
  const [expiring, first] = [record(), record()];
  await store.append(key, null, expiring);
  await store.append(kept, null, first);
  await setTimeout(0.55 * TTL_MS);
  await store.append(kept, first.version, record());
  await setTimeout(0.55 * TTL_MS);
  assert.deepEqual([await idsOf(store, key.owner), await store.read(key)], [["kept"], []]);
  assert.equal((await store.read(kept)).length, 2);
  assert.equal(await store.append(key, expiring.version, record()), false);
  assert.equal(await store.append(key, null, record()), true);
  assert.equal((await store.read(key)).length, 1);
}

/**
 * What every store must do, as checks for any test runner. `expiry: false` leaves out the one for `ttlMs`.
 *
 * @example
 * for (const { name, run } of storeConformance((options) => myStore(options))) test(name, run);
 */
export function storeConformance(create: StoreFactory, { expiry = true } = {}): ConformanceCheck[] {
  const common = Object.entries(checks).map(([name, check]) => ({ name, run: async () => check(await create({})) }));
  const run = async (): Promise<void> => checkExpiry(await create({ ttlMs: TTL_MS }));
  return expiry ? [...common, { name: "expires a conversation after its last write", run }] : common;
}
