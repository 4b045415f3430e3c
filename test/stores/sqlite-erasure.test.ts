import { readFileSync } from "node:fs";
import { join } from "node:path";
import Database from "better-sqlite3";
import { expect, test } from "vitest";
import { sqliteStore } from "../../src/stores/sqlite";
import { temporaryFolder } from "../support/engines";
import { seeded } from "../support/random";

test.each([
  ["delete", 60],
  ["delete", 9000],
  ["wal", 400],
])("in %s mode, rows of up to %i bytes that others' deletes have moved leave no copy", async (mode, size) => {
  const [path, random] = [join(temporaryFolder(), "db"), seeded(size)];
  const database = new Database(path);
  const store = sqliteStore(database);
  database.exec(`PRAGMA journal_mode = ${mode}; PRAGMA synchronous = OFF`);
  const logs = new Map();
  const leaked = [];
  for (let step = 0; step < 4000; step++) {
    const id = `c${Math.floor(random() * 30)}`;
    const { secret, version } = logs.get(id) ?? { secret: `SECRET${step}.`, version: null };
    if (random() < 0.05) {
      await store.delete({ id });
      logs.delete(id);
      if (readFileSync(path).includes(secret)) leaked.push(secret);
    } else {
      await store.append({ id }, version, { version: `v${step}`, data: secret + "-".repeat(random() * size) });
      logs.set(id, { secret, version: `v${step}` });
    }
  }
  expect(leaked).toEqual([]);
});

test.each(["the same", "another"])(
  "a write that was rolled back is gone after a delete by %s connection",
  async (by) => {
    const path = join(temporaryFolder(), "db");
    const database = new Database(path);
    const store = sqliteStore(database);
    await store.append({ id: "room" }, null, { version: "1", data: "-".repeat(500_000) });
    await store.delete({ id: "room" });
    await store.append({ id: "c1" }, null, { version: "1", data: "first" });
    // With a small cache, pages reach the file before the write fails.
    database.exec(`PRAGMA cache_size = 5;
    CREATE TRIGGER fails AFTER INSERT ON kvchat_records WHEN NEW.version = '2' BEGIN SELECT RAISE(ABORT, 'no'); END`);
    await expect(store.append({ id: "c1" }, "1", { version: "2", data: "SECRET".repeat(50_000) })).rejects.toThrow(
      "no",
    );
    expect(readFileSync(path).includes("SECRET")).toBe(true);
    await (by === "another" ? sqliteStore(new Database(path)) : store).delete({ id: "c1" });
    expect(readFileSync(path).includes("SECRET")).toBe(false);
  },
);
