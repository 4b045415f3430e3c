import { setImmediate } from "node:timers/promises";
import { expectFunction, type Options, readOptions } from "../core/checks";
import { type ListedRow, listedRow, readListOptions, toPage } from "./paging";
import { expiry, keyText, parseRecords, tableOptions } from "./rows";
import type { Store, StoreKey, StoreOptions } from "./store";

type Value = string | number;

/** What better-sqlite3 and node:sqlite have in common. */
export interface SqliteDatabase {
  exec(sql: string): unknown;
  prepare(sql: string): { run(...values: Value[]): { changes: number | bigint }; all(...values: Value[]): unknown[] };
}

export interface SqliteStoreOptions extends StoreOptions, Options<typeof tableOptions> {}

const READ_BATCH = 500;
const SWEEP_BATCH = 16;

/** Conversations in two tables of your database, which it creates. It sets `synchronous = FULL`. */
export function sqliteStore(database: SqliteDatabase, options: SqliteStoreOptions = {}): Store {
  expectFunction(database?.prepare, "the database's prepare");
  const { ttlMs, tablePrefix: prefix } = readOptions(tableOptions, options, "sqliteStore's options");
  const oldest = expiry(ttlMs);
  const [logs, records] = [`${prefix}_conversations`, `${prefix}_records`];
  database.exec(`
    PRAGMA synchronous = FULL;
    CREATE TABLE IF NOT EXISTS ${logs} (
      key INTEGER PRIMARY KEY AUTOINCREMENT, owner TEXT NOT NULL, id TEXT NOT NULL, version TEXT NOT NULL,
      updated_at INTEGER NOT NULL, UNIQUE (owner, id));
    CREATE INDEX IF NOT EXISTS ${logs}_by_owner ON ${logs} (owner, updated_at, id);
    CREATE INDEX IF NOT EXISTS ${logs}_by_age ON ${logs} (updated_at);
    CREATE TABLE IF NOT EXISTS ${records} (
      position INTEGER PRIMARY KEY, conversation INTEGER NOT NULL, version TEXT NOT NULL, data TEXT NOT NULL);
    CREATE INDEX IF NOT EXISTS ${records}_in_order ON ${records} (conversation, position);
    CREATE TRIGGER IF NOT EXISTS ${logs}_cascade AFTER DELETE ON ${logs}
      BEGIN DELETE FROM ${records} WHERE conversation = OLD.key; END;`);
  const named = "owner = ? AND id = ?";
  const sql = {
    sweep: database.prepare(
      `DELETE FROM ${logs} WHERE key IN (SELECT key FROM ${logs} WHERE updated_at < ? LIMIT ${SWEEP_BATCH})`,
    ),
    expire: database.prepare(`DELETE FROM ${logs} WHERE ${named} AND updated_at < ?`),
    create: database.prepare(`INSERT OR IGNORE INTO ${logs} (version, updated_at, owner, id) VALUES (?, ?, ?, ?)`),
    advance: database.prepare(`UPDATE ${logs} SET version = ?, updated_at = ? WHERE ${named} AND version = ?`),
    add: database.prepare(
      `INSERT INTO ${records} (conversation, version, data) SELECT key, version, ? FROM ${logs} WHERE ${named}`,
    ),
    find: database.prepare(`SELECT key FROM ${logs} WHERE ${named} AND updated_at >= ?`),
    read: database.prepare(
      `SELECT * FROM ${records} WHERE conversation = ? AND position > ? ORDER BY position LIMIT ${READ_BATCH}`,
    ),
    list: database.prepare(`SELECT id, updated_at FROM ${logs} WHERE owner = ? AND updated_at >= ? AND (updated_at, id) < (?, ?)
      ORDER BY updated_at DESC, id DESC LIMIT ?`),
    delete: database.prepare(`DELETE FROM ${logs} WHERE ${named} AND updated_at >= ?`),
  };
  const nameOf = ({ owner, id }: StoreKey): [string, string] => [keyText(owner), keyText(id)];

  /** Within a transaction of the application's, BEGIN fails: a write there would not be durable. */
  function transaction(work: () => boolean): boolean {
    database.exec("BEGIN IMMEDIATE");
    try {
      const result = work();
      database.exec("COMMIT");
      return result;
    } catch (error) {
      try {
        database.exec("ROLLBACK");
      } catch {
        // On a full disk, SQLite has rolled back already.
      }
      throw error;
    }
  }

  return {
    append: async (key, previous, { version, data }) =>
      transaction(() => {
        const name = nameOf(key);
        sql.expire.run(...name, oldest());
        if (previous === null) sql.sweep.run(oldest());
        const { changes } =
          previous === null
            ? sql.create.run(version, Date.now(), ...name)
            : sql.advance.run(version, Date.now(), ...name, previous);
        return changes > 0 && sql.add.run(JSON.stringify(data), ...name).changes > 0;
      }),
    async read(key) {
      const [log] = sql.find.all(...nameOf(key), oldest()) as { key: number }[];
      const batches = [];
      for (let after: number | undefined = 0; log && after !== undefined; ) {
        const rows = sql.read.all(log.key, after) as { position: number; version: string; data: string }[];
        batches.push(await parseRecords(rows));
        after = rows[READ_BATCH - 1]?.position;
        if (after !== undefined) await setImmediate();
      }
      return batches.flat();
    },
    async list(paging) {
      const { owner, limit, before } = readListOptions(paging);
      const rows = sql.list.all(keyText(owner), oldest(), before.updatedAt, before.tieBreak, limit + 1);
      return toPage((rows as ListedRow[]).map(listedRow), limit);
    },
    delete: async (key) => sql.delete.run(...nameOf(key), oldest()).changes > 0,
  };
}
