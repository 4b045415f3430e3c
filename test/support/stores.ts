import { join } from "node:path";
import { Pool } from "pg";
import { createClient } from "redis";
import { fileStore, memoryStore, type Store, type StoreOptions } from "../../src";
import { postgresStore } from "../../src/stores/postgres";
import { redisStore } from "../../src/stores/redis";
import { type SqliteDatabase, sqliteStore } from "../../src/stores/sqlite";
import { uniqueName } from "./services";

export interface StoreKind {
  name: string;
  available: boolean;
  /** Makes an empty store, and hands `onDone` whatever must be closed. One on a server can `dump` all that it holds. */
  open(
    options: StoreOptions,
    folder: string,
    onDone: (close: () => unknown) => void,
  ): Promise<Store & { dump?(): Promise<string> }>;
}

const { KVCHAT_TEST_POSTGRES: postgres, KVCHAT_TEST_REDIS: redis } = process.env;

export function openSqlite(path: string): SqliteDatabase & { close(): void } {
  const Database = process.getBuiltinModule("node:sqlite" as "sqlite") ?? { DatabaseSync: require("better-sqlite3") };
  return new (Database as { DatabaseSync: new (path: string) => SqliteDatabase & { close(): void } }).DatabaseSync(
    path,
  );
}

/** As an application's own store may be. */
export function fourMethods({ append, read, list, delete: remove }: Store): Store {
  return { append, read, list, delete: remove };
}

export const storeKinds: StoreKind[] = [
  { name: "memory", available: true, open: async (options) => memoryStore(options) },
  { name: "file", available: true, open: async (options, folder) => fileStore(folder, options) },
  {
    name: "SQLite",
    available: true,
    async open(options, folder, onDone) {
      const database = openSqlite(join(folder, "chats.db"));
      onDone(() => database.close());
      return sqliteStore(database, options);
    },
  },
  {
    name: "PostgreSQL",
    available: Boolean(postgres),
    async open(options, _folder, onDone) {
      const pool = new Pool({ connectionString: postgres });
      onDone(() => pool.end());
      const tablePrefix = uniqueName();
      const dump = async (): Promise<string> => JSON.stringify((await pool.query(`TABLE ${tablePrefix}_records`)).rows);
      return { ...postgresStore(pool, { ...options, tablePrefix }), dump };
    },
  },
  {
    name: "Redis",
    available: Boolean(redis),
    async open(options, _folder, onDone) {
      const client = await createClient({ url: redis }).connect();
      onDone(() => client.close());
      const keyPrefix = uniqueName();
      const logs = (keys: string[]): string[] => keys.filter((key) => /:\w{32}$/.test(key));
      const dump = async (): Promise<string> =>
        JSON.stringify(
          await Promise.all(logs(await client.keys(`${keyPrefix}*`)).map((key) => client.lRange(key, 0, -1))),
        );
      return { ...redisStore(client, { ...options, keyPrefix }), dump };
    },
  },
];
