import { randomBytes } from "node:crypto";
import { invalid, is, isKey, isOwner, type Options, optional, readOptions } from "../core/checks";
import { hasCode, KvchatError } from "../core/errors";
import type { JsonObject } from "../core/json";
import { guarded } from "../stores/guarded";
import { deleteLog, deleteSpare, readLog, replaceLog } from "../stores/replacing";
import type { Store, StoredRecord, StoreKey } from "../stores/store";

const storeLocationOptions = {
  store: is.having<Store>("append"),
  id: isKey,
  owner: isOwner,
  /** Ends this call's wait for the store. */
  signal: optional(is.signal),
};
export interface StoreLocation extends Options<typeof storeLocationOptions> {}

/** Records that a journal has not seen. */
export interface News {
  /** `isOwn`: this journal wrote it, but never learnt that the write had arrived. */
  records: { data: JsonObject; isOwn: boolean }[];
  /** The log was rewritten, and these are all of it. */
  isWhole: boolean;
}

type Signal = AbortSignal | undefined;

/** Begins every version that this process writes. Its writers queue, so what they wrote is no conflict. */
const THIS_PROCESS = randomBytes(4).toString("hex");

/** One conversation's log in a store, and how much of it has been seen. */
export class Journal {
  readonly store: Store;
  readonly key: StoreKey;
  /** The log has lost text, and this process's caches have not been told. */
  wasErasedElsewhere = false;
  #version: string | null = null;
  readonly #unanswered = new Set<string>();

  constructor(location: StoreLocation) {
    const { store, id, owner } = readOptions(storeLocationOptions, location, "the options");
    if (id === "") throw invalid("some text", "id", id);
    this.store = store;
    this.key = { id, owner };
  }

  /** Hands all records to `use`, and moves on to their version only if that succeeds. */
  async read<T>(use: (records: JsonObject[]) => Promise<T>, signal?: Signal): Promise<T> {
    const records = await this.#readExisting(signal);
    const result = await use(records.map(({ data }) => data));
    this.#version = records.at(-1)?.version ?? null;
    return result;
  }

  /** Empty if there is no log. */
  readIfAny<T>(signal: Signal): Promise<T[]> {
    const none = (error: unknown): Promise<T[]> =>
      hasCode(error, "NOT_FOUND") ? Promise.resolve([]) : Promise.reject(error);
    return this.read(async (records) => records as T[], signal).catch(none);
  }

  /** Hands any news to `absorb`, and returns it. `CONFLICT` if another process has changed the conversation. */
  async follow(absorb: (news: News) => Promise<void>, signal: Signal): Promise<News | undefined> {
    const { isLatest } = guarded(this.store, signal);
    if (this.#version !== null && (await isLatest?.(this.key, this.#version))) return undefined;
    const records = await this.#readExisting(signal);
    const seen = records.findIndex(({ version }) => version === this.#version);
    const unseen = records.slice(seen + 1);
    if (unseen.length === 0) return undefined;
    // Another process may have only prepared its next window, which changes no message.
    const isForeign = ({ version, data }: StoredRecord): boolean =>
      !version.startsWith(THIS_PROCESS) && Object.keys(data).some((name) => name !== "windows");
    if (unseen.some(isForeign)) throw this.conflict();
    const news = {
      records: unseen.map(({ version, data }) => ({ data, isOwn: this.#unanswered.has(version) })),
      isWhole: seen < 0,
    };
    await absorb(news);
    this.#version = unseen.at(-1)?.version ?? null;
    this.#unanswered.clear();
    return news;
  }

  async create(data: JsonObject, signal?: Signal): Promise<void> {
    if (!(await this.append(data, signal)))
      throw new KvchatError("CONFLICT", `The conversation ${this.#name} already exists; open it instead`);
  }

  /** False if the log has moved on. */
  append(data: JsonObject, signal?: Signal): Promise<boolean> {
    return this.#write(data, signal, (store, record) => store.append(this.key, this.#version, record));
  }

  /** Makes `data` the log's only record. False if the log has moved on. */
  async replace(data: JsonObject, signal: Signal): Promise<boolean> {
    const previous = this.#version ?? "";
    const isWritten = await this.#write(data, signal, (store, record) => replaceLog(store, this.key, previous, record));
    await deleteSpare(guarded(this.store, signal), this.key);
    return isWritten;
  }

  delete(signal?: Signal): Promise<boolean> {
    return deleteLog(guarded(this.store, signal), this.key);
  }

  conflict(): KvchatError {
    const cause = `Someone else has written to the conversation ${this.#name}`;
    return new KvchatError("CONFLICT", `${cause}. Call reload() and try again.`);
  }

  async #write(
    data: JsonObject,
    signal: Signal,
    write: (store: Store, record: StoredRecord) => Promise<boolean>,
  ): Promise<boolean> {
    const store = guarded(this.store, signal);
    const title = data.title === undefined ? {} : { title: String(data.title ?? "") };
    const record = { version: THIS_PROCESS + randomBytes(8).toString("hex"), data, ...title };
    const hasArrived = async (): Promise<boolean> =>
      (await store.read(this.key)).some(({ version }) => version === record.version);
    this.#unanswered.add(record.version);
    const isWritten = await write(store, record).then(
      // A client that retries by itself is refused for the write that it has already made.
      (isAccepted) => isAccepted || hasArrived(),
      async (error) => {
        // Reading back proves nothing if the flush failed. After an abort, it is left to the next call.
        const skipsReading = error.cause?.syscall?.endsWith("sync") || signal?.aborted;
        if (skipsReading || !(await hasArrived().catch(() => false))) throw error;
        return true;
      },
    );
    this.#unanswered.delete(record.version);
    if (isWritten) this.#version = record.version;
    return isWritten;
  }

  async #readExisting(signal: Signal): Promise<StoredRecord[]> {
    const records = await readLog(guarded(this.store, signal), this.key);
    const [first] = records;
    // A writer in this process has told the caches itself, unless it never learnt that its rewrite had arrived.
    const isKnownHere = first?.version.startsWith(THIS_PROCESS) && !this.#unanswered.has(first.version);
    const isRewritten = this.#version !== null && !records.some(({ version }) => version === this.#version);
    if (isRewritten && !isKnownHere) this.wasErasedElsewhere = true;
    if (first === undefined)
      throw new KvchatError("NOT_FOUND", `The store has no conversation ${this.#name} for this owner`);
    return records;
  }

  get #name(): string {
    return JSON.stringify(this.key.id);
  }
}
