import { expectFunction, type Options, readOptions } from "../core/checks";
import { expiry, sweeper } from "./expiry";
import { type ListedRow, listedRow, readListOptions, toPage } from "./paging";
import { keyText, parseRecords, surviveDisconnects, tableOptions } from "./rows";
import type { Store, StoredRecord, StoreKey, StoreOptions } from "./store";

/** A Pool or Client of the `pg` package. */
export interface PostgresClient {
  query(text: string, values?: unknown[]): Promise<{ rows: unknown[] }>;
}

export interface PostgresStoreOptions extends StoreOptions, Options<typeof tableOptions> {}

const SWEEP_BATCH = 100;

/** Conversations in three tables of your database, which it creates on first use. Each write is one statement. */
export function postgresStore(client: PostgresClient, options: PostgresStoreOptions = {}): Store {
  expectFunction(client?.query, "the client's query");
  const { ttlMs, tablePrefix: prefix } = readOptions(tableOptions, options, "postgresStore's options");
  const oldest = expiry(ttlMs);
  surviveDisconnects(client);
  const [logs, records, titles] = [`${prefix}_conversations`, `${prefix}_records`, `${prefix}_titles`];
  // The data is text because jsonb would reorder keys and refuse \u0000. The lock lets servers start together.
  const schema = `DO $$ BEGIN
    IF to_regclass('${titles}') IS NOT NULL THEN RETURN; END IF;
    PERFORM pg_advisory_xact_lock(hashtext('${logs}'));
    CREATE TABLE IF NOT EXISTS ${logs} (
      key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, owner text NOT NULL, id text COLLATE "C" NOT NULL,
      version text NOT NULL, length integer NOT NULL, updated_at bigint NOT NULL, UNIQUE (owner, id));
    CREATE INDEX IF NOT EXISTS ${logs}_by_owner ON ${logs} (owner, updated_at, id);
    CREATE INDEX IF NOT EXISTS ${logs}_by_age ON ${logs} (updated_at);
    CREATE TABLE IF NOT EXISTS ${records} (
      conversation bigint REFERENCES ${logs} ON DELETE CASCADE, position integer, version text NOT NULL,
      data text NOT NULL, PRIMARY KEY (conversation, position));
    CREATE TABLE IF NOT EXISTS ${titles} (conversation bigint PRIMARY KEY REFERENCES ${logs} ON DELETE CASCADE, title text NOT NULL);
  END $$`;
  let ready: Promise<unknown> | undefined;
  async function query<Row>(text: string, ...values: unknown[]): Promise<Row[]> {
    ready ??= client.query(schema).catch((error) => {
      ready = undefined;
      throw error;
    });
    await ready;
    return (await client.query(text, values)).rows as Row[];
  }
  const named = "owner = $1 AND id = $2";
  const nameOf = ({ owner, id }: StoreKey): string[] => [keyText(owner), keyText(id)];
  const withRecord = (change: string, also: string = ""): string =>
    `WITH log AS (${change} RETURNING key, length), ${also}
    named AS (INSERT INTO ${titles} SELECT key, $6::text FROM log WHERE $6::text IS NOT NULL
      ON CONFLICT (conversation) DO UPDATE SET title = excluded.title)
    INSERT INTO ${records} SELECT key, length, $3, $5 FROM log RETURNING 1`;
  const create = withRecord(
    `INSERT INTO ${logs} (owner, id, version, length, updated_at) VALUES ($1, $2, $3, 1, $4) ON CONFLICT DO NOTHING`,
  );
  const update = `UPDATE ${logs} SET version = $3, length = length + 1, updated_at = $4
    WHERE ${named} AND version = $7 AND updated_at >= $8`;
  const advance = withRecord(update);
  const replace = withRecord(
    update,
    `old AS (DELETE FROM ${records} USING log WHERE conversation = key AND position < length),`,
  );
  const sweep = `DELETE FROM ${logs}
    WHERE key IN (SELECT key FROM ${logs} WHERE updated_at < $1 LIMIT ${SWEEP_BATCH} FOR UPDATE SKIP LOCKED) RETURNING 1`;
  const onUse = sweeper(client, prefix, ttlMs, async () => {
    while ((await query(sweep, oldest())).length > 0);
    const [row] = await query<{ time: string | null }>(`SELECT min(updated_at) AS time FROM ${logs}`);
    return row?.time ? Number(row.time) : undefined;
  });
  const write = async (
    text: string,
    key: StoreKey,
    { version, data, title }: StoredRecord,
    ...more: unknown[]
  ): Promise<boolean> =>
    (
      await query(
        text,
        ...nameOf(key),
        version,
        Date.now(),
        JSON.stringify(data),
        JSON.stringify(title) ?? null,
        ...more,
      ).finally(onUse)
    ).length > 0;

  return {
    ttlMs,
    async append(key, previous, record) {
      if (previous !== null) return write(advance, key, record, previous, oldest());
      if (ttlMs !== undefined)
        await query(`DELETE FROM ${logs} WHERE ${named} AND updated_at < $3`, ...nameOf(key), oldest());
      return write(create, key, record);
    },
    replace: (key, previous, record) =>
      write(replace, key, { ...record, title: record.title ?? "" }, previous, oldest()),
    async isLatest(key, version) {
      const text = `SELECT 1 FROM ${logs} WHERE ${named} AND version = $3 AND updated_at >= $4`;
      return (await query(text, ...nameOf(key), version, oldest())).length > 0;
    },
    async read(key) {
      const text = `SELECT record.version, data FROM ${logs} JOIN ${records} record ON conversation = key
        WHERE ${named} AND updated_at >= $3 ORDER BY position`;
      onUse();
      return parseRecords(await query(text, ...nameOf(key), oldest()));
    },
    async list(paging) {
      const { owner, limit, before } = readListOptions(paging);
      const text = `SELECT id, updated_at, title FROM ${logs} LEFT JOIN ${titles} ON conversation = key
        WHERE owner = $1 AND updated_at >= $2 AND (updated_at, id) < ($3, $4)
        ORDER BY updated_at DESC, id DESC LIMIT $5`;
      const values = [keyText(owner), oldest(), before.updatedAt, before.tieBreak, limit + 1];
      return toPage((await query<ListedRow>(text, ...values)).map(listedRow), limit);
    },
    async delete(key) {
      const text = `DELETE FROM ${logs} WHERE ${named} RETURNING updated_at >= $3 AS live`;
      const [row] = await query<{ live: boolean }>(text, ...nameOf(key), oldest());
      return row?.live ?? false;
    },
  };
}
