import type { Allocate } from "../../core/saved-kv";

export interface BlobInfo {
  key: string;
  bytes: number;
  /** Milliseconds since 1970. */
  modifiedAt: number;
}

/** Where KV segments outlive the process. Keys are `folder/name`, in lower-case letters, digits and dashes. */
export interface BlobStore {
  /** The budget; the folders written to longest ago are deleted to keep it. */
  readonly maxBytes: number;
  /**
   * Its calls are quick, and `put` keeps no hold of `parts` once it is done.
   * @internal
   */
  readonly isLocal?: boolean;
  /** One folder's blobs, or all. It may stop once it has `enough`. */
  list(folder: string | undefined, signal: AbortSignal, enough?: number): Promise<BlobInfo[]>;
  /** It may read into room from `allocate`, which spares memory. */
  get(key: string, signal: AbortSignal, allocate?: Allocate): Promise<Uint8Array>;
  /** Readers must see the whole blob or none of it. */
  put(key: string, parts: readonly Uint8Array[], signal: AbortSignal): Promise<void>;
  delete(keys: readonly string[], signal: AbortSignal): Promise<void>;
}
