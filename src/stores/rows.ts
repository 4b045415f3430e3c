import { EventEmitter } from "node:events";
import { invalid, optional } from "../core/checks";
import { breathe } from "../core/lifetime";
import { type StoredRecord, storeOptions } from "./store";

/** Any string as plain text without NUL or lone surrogates, which databases refuse or change. */
export function keyText(value: string | undefined): string {
  return JSON.stringify(value ?? null);
}

/** Parses stored records without holding the event loop for long. */
export async function parseRecords(rows: readonly { version: string; data: string }[]): Promise<StoredRecord[]> {
  const records: StoredRecord[] = [];
  for (const { version, data } of rows) {
    records.push({ version, data: JSON.parse(data) });
    await breathe();
  }
  return records;
}

export const tableOptions = {
  ...storeOptions,
  /** Default `"kvchat"`. */
  tablePrefix: optional(expectTablePrefix, "kvchat"),
};

function expectTablePrefix(prefix: string, name: string): string {
  if (typeof prefix === "string" && /^[a-z_][a-z0-9_]{0,39}$/.test(prefix)) return prefix;
  throw invalid("up to 40 lower-case letters, digits or underscores", name, prefix);
}

/** Drivers emit "error" when their server restarts, which ends a process that is not listening. Calls still fail. */
export function surviveDisconnects(client: object): void {
  if (client instanceof EventEmitter && client.listenerCount("error") === 0) client.on("error", () => {});
}
