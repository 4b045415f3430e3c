import { setImmediate } from "node:timers/promises";
import { expectFunction, type Options, readOptions } from "../core/checks";
import { expiry, sweeper } from "./expiry";
import { type ListedRow, listedRow, readListOptions, toPage } from "./paging";
import { keyText, parseRecords, tableOptions } from "./rows";
import { type SqliteDatabase, SqliteErasure } from "./sqlite-erasure";
import type { Store, StoredRecord, StoreKey, StoreOptions } from "./store";

export type { SqliteDatabase };

export interface SqliteStoreOptions extends StoreOptions, Options<typeof tableOptions> {}

const READ_BATCH = 100;
const SWEEP_BATCH = 16;

/** Conversations in three tables of your database, which it creates. It sets `synchronous = FULL` and `secure_delete`. */
export function sqliteStore(database: SqliteDatabase, options: SqliteStoreOptions = {}): Store {
  expectFunction(database?.prepare, "the database's prepare");
  const { ttlMs, tablePrefix: prefix } = readOptions(tableOptions, options, "sqliteStore's options");
  const oldest = expiry(ttlMs);
  const [logs, records, titles] = [`${prefix}_conversations`, `${prefix}_records`, `${prefix}_titles`];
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
      BEGIN DELETE FROM ${records} WHERE conversation = OLD.key; END;
    CREATE TABLE IF NOT EXISTS ${titles} (conversation INTEGER PRIMARY KEY, title TEXT NOT NULL);
    CREATE TRIGGER IF NOT EXISTS ${titles}_cascade AFTER DELETE ON ${logs}
      BEGIN DELETE FROM ${titles} WHERE conversation = OLD.key; END;`);
  const erasure = new SqliteErasure(database, records);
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
    name: database.prepare(`INSERT INTO ${titles} SELECT key, ? FROM ${logs} WHERE ${named}`),
    unname: database.prepare(`DELETE FROM ${titles} WHERE conversation = (SELECT key FROM ${logs} WHERE ${named})`),
    find: database.prepare(`SELECT key, version FROM ${logs} WHERE ${named} AND updated_at >= ?`),
    empty: database.prepare(`DELETE FROM ${records} WHERE conversation = (SELECT key FROM ${logs} WHERE ${named})`),
    oldest: database.prepare(`SELECT min(updated_at) AS time FROM ${logs}`),
    read: database.prepare(
      `SELECT position, version, ltrim(data) AS data FROM ${records}
        WHERE conversation = ? AND position > ? ORDER BY position LIMIT ${READ_BATCH}`,
    ),
    list: database.prepare(`SELECT id, updated_at, ltrim(title) AS title FROM ${logs} LEFT JOIN ${titles} ON conversation = key
      WHERE owner = ? AND updated_at >= ? AND (updated_at, id) < (?, ?)
      ORDER BY updated_at DESC, id DESC LIMIT ?`),
    delete: database.prepare(`DELETE FROM ${logs} WHERE ${named}`),
  };
  const nameOf = ({ owner, id }: StoreKey): [string, string] => [keyText(owner), keyText(id)];
  const find = (key: StoreKey): { key: number; version: string } | undefined =>
    sql.find.all(...nameOf(key), oldest())[0] as { key: number; version: string } | undefined;

  /** Within a transaction of the application's, BEGIN fails: a write there would not be durable. */
  function transaction<T>(work: () => T): T {
    database.exec("BEGIN IMMEDIATE");
    try {
      const result = work();
      database.exec("COMMIT");
      return result;
    } catch (error) {
      erasure.noteRollback();
      try {
        database.exec("ROLLBACK");
      } catch {
        // On a full disk, SQLite has rolled back already.
      }
      throw error;
    }
  }

  function scrub(): void {
    transaction(() => erasure.blankFreePages());
    erasure.emptyLog();
  }

  const onUse = sweeper(database, prefix, ttlMs, async () => {
    let rounds = 0;
    for (; transaction(() => sql.sweep.run(oldest()).changes > 0); rounds++) await setImmediate();
    if (rounds > 0) scrub();
    return (sql.oldest.all() as { time: number | null }[])[0]?.time ?? undefined;
  });
  onUse();

  function write(
    key: StoreKey,
    previous: string | null,
    { version, data, title }: StoredRecord,
    replaces: boolean,
  ): boolean {
    const name = nameOf(key);
    let hasExpired = false;
    const isWritten = transaction(() => {
      hasExpired = sql.expire.run(...name, oldest()).changes > 0;
      const { changes } =
        previous === null
          ? sql.create.run(version, Date.now(), ...name)
          : sql.advance.run(version, Date.now(), ...name, previous);
      if (changes > 0 && replaces) sql.empty.run(...name);
      if (changes > 0 && (replaces || title !== undefined)) sql.unname.run(...name);
      if (changes > 0 && title) sql.name.run(erasure.outOfTree(JSON.stringify(title)), ...name);
      return changes > 0 && sql.add.run(erasure.outOfTree(JSON.stringify(data)), ...name).changes > 0;
    });
    if (hasExpired || (isWritten && replaces)) scrub();
    onUse();
    return isWritten;
  }

  return {
    ttlMs,
    append: async (key, previous, record) => write(key, previous, record, false),
    replace: async (key, previous, record) => write(key, previous, record, true),
    isLatest: async (key, version) => find(key)?.version === version,
    async read(key) {
      const log = find(key);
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
    async delete(key) {
      const existed = find(key) !== undefined;
      sql.delete.run(...nameOf(key));
      scrub();
      return existed;
    },
  };
}
