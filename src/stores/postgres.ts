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

/** Conversations in two tables of your database, which it creates on first use. Each write is one statement. */
export function postgresStore(client: PostgresClient, options: PostgresStoreOptions = {}): Store {
  expectFunction(client?.query, "the client's query");
  const { ttlMs, tablePrefix: prefix } = readOptions(tableOptions, options, "postgresStore's options");
  const oldest = expiry(ttlMs);
  surviveDisconnects(client);
  const [logs, records] = [`${prefix}_conversations`, `${prefix}_records`];
  // The data is text because jsonb would reorder keys and refuse \u0000. The lock lets servers start together.
  const schema = `DO $$ BEGIN
    IF to_regclass('${records}') IS NOT NULL THEN RETURN; END IF;
    PERFORM pg_advisory_xact_lock(hashtext('${logs}'));
    CREATE TABLE IF NOT EXISTS ${logs} (
      key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, owner text NOT NULL, id text COLLATE "C" NOT NULL,
      version text NOT NULL, length integer NOT NULL, updated_at bigint NOT NULL, UNIQUE (owner, id));
    CREATE INDEX IF NOT EXISTS ${logs}_by_owner ON ${logs} (owner, updated_at, id);
    CREATE INDEX IF NOT EXISTS ${logs}_by_age ON ${logs} (updated_at);
    CREATE TABLE IF NOT EXISTS ${records} (
      conversation bigint REFERENCES ${logs} ON DELETE CASCADE, position integer, version text NOT NULL,
      data text NOT NULL, PRIMARY KEY (conversation, position));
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
  const withRecord = (change: string): string =>
    `WITH log AS (${change} RETURNING key, length) INSERT INTO ${records} SELECT key, length, $3, $5 FROM log RETURNING 1`;
  const create = withRecord(
    `INSERT INTO ${logs} (owner, id, version, length, updated_at) VALUES ($1, $2, $3, 1, $4) ON CONFLICT DO NOTHING`,
  );
  const update = `UPDATE ${logs} SET version = $3, length = length + 1, updated_at = $4
    WHERE ${named} AND version = $6 AND updated_at >= $7`;
  const advance = withRecord(update);
  const replace = `WITH log AS (${update} RETURNING key, length),
    old AS (DELETE FROM ${records} USING log WHERE conversation = key AND position < length)
    INSERT INTO ${records} SELECT key, length, $3, $5 FROM log RETURNING 1`;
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
    { version, data }: StoredRecord,
    ...more: unknown[]
  ): Promise<boolean> =>
    (await query(text, ...nameOf(key), version, Date.now(), JSON.stringify(data), ...more).finally(onUse)).length > 0;

  return {
    ttlMs,
    async append(key, previous, record) {
      if (previous !== null) return write(advance, key, record, previous, oldest());
      if (ttlMs !== undefined)
        await query(`DELETE FROM ${logs} WHERE ${named} AND updated_at < $3`, ...nameOf(key), oldest());
      return write(create, key, record);
    },
    replace: (key, previous, record) => write(replace, key, record, previous, oldest()),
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
      const text = `SELECT id, updated_at FROM ${logs} WHERE owner = $1 AND updated_at >= $2 AND (updated_at, id) < ($3, $4)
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
