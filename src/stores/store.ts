import { is, isOwner, neverNull, type Options, optional } from "../core/checks";
import type { JsonObject } from "../core/json";

/** Ids are per owner, so one owner cannot tell which ids another uses. */
export interface StoreKey {
  id: string;
  owner: string | undefined;
}

export interface StoredRecord {
  /** Letters and digits, unique to this record. */
  version: string;
  /** Must come back with the same strings and key order. */
  data: JsonObject;
  /** The title that `list` gives from now on; empty for none. Without it, `append` keeps the last and `replace` drops it. */
  title?: string;
}

export const listOptions = {
  owner: isOwner,
  /** Default 50; at most 1000. */
  limit: optional(is.integer(1, 1000), 50),
  /** From the previous page. */
  cursor: neverNull(is.string()),
};
export interface ListOptions extends Options<typeof listOptions> {}

export interface ConversationPage {
  /** The most recently written first. */
  conversations: { id: string; updatedAt: number; title?: string }[];
  /** Absent on the last page. */
  cursor?: string;
}

/** A log of records for each conversation. An expired conversation counts as absent everywhere. */
export interface Store {
  /**
   * Adds the record durably if the log's last version is `previous`, or with `null` if there is no log.
   * Returns whether it did; of writers with the same `previous`, only one may.
   */
  append(key: StoreKey, previous: string | null, record: StoredRecord): Promise<boolean>;
  /** Oldest first; empty if there is no log. */
  read(key: StoreKey): Promise<StoredRecord[]>;
  list(options?: ListOptions): Promise<ConversationPage>;
  /** Returns whether there was a log. */
  delete(key: StoreKey): Promise<boolean>;
  /**
   * Like `append`, but the record becomes the log's only one, and no trace of the others stays. A crash must leave the old
   * log or the new one. Without it, `erase` is `UNSUPPORTED`.
   */
  replace?(key: StoreKey, previous: string, record: StoredRecord): Promise<boolean>;
  /** Whether the log exists and ends with this version. It is asked before each turn; without it, the log is read. */
  isLatest?(key: StoreKey, version: string): Promise<boolean>;
  /** Given if conversations expire, so that their KV state expires with them. */
  readonly ttlMs?: number;
}

export const storeOptions = {
  /** A conversation expires this long after its last write. Default: never. */
  ttlMs: neverNull(is.amount(1)),
};
export interface StoreOptions extends Options<typeof storeOptions> {}
