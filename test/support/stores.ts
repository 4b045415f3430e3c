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
  /** Makes an empty store, and hands `onDone` whatever must be closed. */
  open(options: StoreOptions, folder: string, onDone: (close: () => unknown) => void): Promise<Store>;
}

const { KVCHAT_TEST_POSTGRES: postgres, KVCHAT_TEST_REDIS: redis } = process.env;

export function openSqlite(path: string): SqliteDatabase & { close(): void } {
  const Database = process.getBuiltinModule("node:sqlite" as "sqlite") ?? { DatabaseSync: require("better-sqlite3") };
  return new (Database as { DatabaseSync: new (path: string) => SqliteDatabase & { close(): void } }).DatabaseSync(
    path,
  );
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
      return postgresStore(pool, { ...options, tablePrefix: uniqueName() });
    },
  },
  {
    name: "Redis",
    available: Boolean(redis),
    async open(options, _folder, onDone) {
      const client = await createClient({ url: redis }).connect();
      onDone(() => client.close());
      return redisStore(client, { ...options, keyPrefix: uniqueName() });
    },
  },
];
