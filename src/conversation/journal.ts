import { randomBytes } from "node:crypto";
import { invalid, is, isKey, isOwner, type Options, readOptions } from "../core/checks";
import { KvchatError, rethrowAs } from "../core/errors";
import type { JsonObject } from "../core/json";
import type { Store, StoredRecord, StoreKey } from "../stores/store";

const locationOptions = { store: is.having<Store>("append"), id: isKey, owner: isOwner };
export interface StoreLocation extends Options<typeof locationOptions> {}

/** One conversation's log in a store, and how much of it this process has seen. */
export class Journal {
  readonly #store: Store;
  readonly key: StoreKey;
  #version: string | null = null;

  constructor(location: StoreLocation) {
    const { store, id, owner } = readOptions(locationOptions, location, "the options");
    if (id === "") throw invalid("some text", "id", id);
    this.#store = store;
    this.key = { id, owner };
  }

  /** Hands all records to `use`, and moves on to their version only if that succeeds. */
  async read<T>(use: (records: JsonObject[]) => Promise<T>): Promise<T> {
    const records = await this.#read();
    if (records.length === 0) throw this.#notFound();
    const result = await use(records.map(({ data }) => data));
    this.#version = records.at(-1)?.version ?? null;
    return result;
  }

  async append(data: JsonObject): Promise<void> {
    const record = { version: randomBytes(12).toString("hex"), data };
    while (!(await this.#tryAppend(record))) {
      if (this.#version === null)
        throw new KvchatError("CONFLICT", `The conversation ${this.#name} already exists; open it instead`);
      const records = await this.#read();
      if (records.length === 0) throw this.#notFound();
      // A client that retries by itself is refused for the write that it has already made.
      if (records.some(({ version }) => version === record.version)) break;
      // Another process may have only prepared its next window, which changes no message.
      const seen = records.findIndex(({ version }) => version === this.#version);
      const unseen = seen < 0 ? [] : records.slice(seen + 1);
      if (unseen.length === 0 || unseen.some((other) => Object.keys(other.data).join() !== "windows")) {
        const cause = `Someone else has written to the conversation ${this.#name}`;
        throw new KvchatError("CONFLICT", `${cause}. Call reload() and try again.`);
      }
      this.#version = unseen.at(-1)?.version ?? null;
    }
    this.#version = record.version;
  }

  delete(): Promise<boolean> {
    return this.#guarded(() => this.#store.delete(this.key));
  }

  #tryAppend(record: StoredRecord): Promise<boolean> {
    return this.#guarded(() => this.#store.append(this.key, this.#version, record)).catch(async (error) => {
      // What failed to reach the disk can still be read.
      if (error.cause?.syscall?.endsWith("sync")) throw error;
      // The write may have arrived though its answer did not.
      const records = await this.#read().catch(() => []);
      if (records.some(({ version }) => version === record.version)) return true;
      throw error;
    });
  }

  #read(): Promise<StoredRecord[]> {
    return this.#guarded(() => this.#store.read(this.key));
  }

  async #guarded<T>(call: () => Promise<T>): Promise<T> {
    try {
      return await call();
    } catch (cause) {
      if (cause instanceof KvchatError) throw cause;
      return rethrowAs("STORE_FAILED", "The store failed")(cause);
    }
  }

  get #name(): string {
    return JSON.stringify(this.key.id);
  }

  #notFound(): KvchatError {
    return new KvchatError("NOT_FOUND", `The store has no conversation ${this.#name} for this owner`);
  }
}
