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
}

export interface ListOptions {
  owner?: string;
  /** Default 50; at most 1000. */
  limit?: number;
  /** From the previous page. */
  cursor?: string;
}

export interface ConversationPage {
  /** The most recently written first. */
  conversations: { id: string; updatedAt: number }[];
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
}

export interface StoreOptions {
  /** A conversation expires this long after its last write. Default: never. */
  ttlMs?: number;
}

export const MAX_KEY_LENGTH = 256;
