// What `secure_delete` alone would leave of deleted text in a SQLite file.

type Value = string | number;

/** What better-sqlite3 and node:sqlite have in common. */
export interface SqliteDatabase {
  exec(sql: string): unknown;
  prepare(sql: string): { run(...values: Value[]): { changes: number | bigint }; all(...values: Value[]): unknown[] };
}

const FILLER_BYTES = 2 ** 24;

export class SqliteErasure {
  /** The `data_version` at which the free pages were last known to be blank. */
  #blankAt: unknown;

  constructor(
    private readonly database: SqliteDatabase,
    private readonly records: string,
  ) {
    database.exec("PRAGMA secure_delete = ON");
  }

  /**
   * SQLite moves the start of a row from page to page, and the old copies are never overwritten. A page of leading
   * spaces pushes all of the text into overflow pages, which stay where they are.
   */
  outOfTree(json: string): string {
    return " ".repeat(Number(this.#pragma("page_size"))) + json;
  }

  /** A rollback does not restore the free pages that a write had used. */
  noteRollback(): void {
    this.#blankAt = undefined;
  }

  /** Needs a transaction. Any other connection, or an earlier process, may have rolled back too. */
  blankFreePages(): void {
    const version = this.#pragma("data_version");
    if (version === this.#blankAt || this.#pragma("journal_mode") === "wal") return;
    const fill = this.database.prepare(`INSERT INTO ${this.records} VALUES (NULL, 0, '', zeroblob(?))`);
    const freeBytes = (): number => Number(this.#pragma("freelist_count")) * Number(this.#pragma("page_size"));
    for (let left = freeBytes(); left > 0; left = freeBytes()) fill.run(Math.min(left, FILLER_BYTES));
    this.database.exec(`DELETE FROM ${this.records} WHERE conversation = 0`);
    this.#blankAt = version;
  }

  /** In WAL mode, the file and its log both keep old pages until this. */
  emptyLog(): void {
    this.database.exec("PRAGMA wal_checkpoint(TRUNCATE)");
  }

  #pragma(name: string): unknown {
    return Object.values(this.database.prepare(`PRAGMA ${name}`).all()[0] ?? {})[0];
  }
}
