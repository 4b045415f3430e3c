import { randomUUID } from "node:crypto";
import { expectArray, expectObject, is, isKey, isOwner, isText, isTime, optional, readOptions } from "../core/checks";
import { KvchatError } from "../core/errors";
import type { JsonObject } from "../core/json";
import { breathe } from "../core/lifetime";
import { type ChangeJson, readChange, writeChange } from "./change-json";
import { type Change, History } from "./history";
import type { Journal, News } from "./journal";
import { mergeStates, stateText } from "./state";

export interface ConversationJson extends ChangeJson {
  version: 1;
  id: string;
  createdAt: number;
  system?: string;
  title?: string;
  owner?: string;
  /** In a fork or copy: names the conversation that it goes back to. */
  lineage?: string;
  state: JsonObject;
}

export const transcriptOptions = {
  system: optional(isText),
  /** Whose conversation this is. Past the system prompt, cached tokens are shared only within an owner. */
  owner: isOwner,
  state: optional(stateText, {}),
  /** Its name in `store.list`, of at most 256 characters. */
  title: optional(isKey),
};

type Identity = Partial<Omit<ConversationJson, keyof ChangeJson | "state">> & {
  state?: object;
  seal?: string;
  nonce?: string;
};
/** A change to what stands above the messages. Null removes it. */
type Heading = { system?: string | null; title?: string | null };
type StoredChange = ChangeJson & Heading & { state?: JsonObject };
type Signal = AbortSignal | undefined;

const MESSAGES_AT_ONCE = 50;

/** All of a conversation that is saved. With a journal, a change reaches the store before it reaches memory. */
export class Transcript {
  readonly id: string;
  readonly createdAt: number;
  system: string | undefined;
  title: string | undefined;
  readonly owner: string | undefined;
  /** The same in a conversation, its forks and their copies, which may share cached tokens without an owner. */
  readonly lineage: string;
  /** A secret that keeps KV state from a snapshot, and all that follows from it, apart. Only a store is told it. */
  seal: string | undefined;
  /** Tells this log from one of the same name in another store, or from before a deletion. 0.1.0 stored none. */
  nonce: string | undefined;
  readonly history: History = new History();
  state: JsonObject;
  journal: Journal | undefined;
  #storedState: string;

  constructor({
    id = randomUUID(),
    createdAt = Date.now(),
    system,
    title,
    owner,
    state,
    lineage,
    seal,
    nonce,
  }: Identity) {
    const read = readOptions(transcriptOptions, { system, title, owner, state }, "the conversation options");
    this.id = isKey(id, "id");
    this.createdAt = isTime(createdAt, "createdAt");
    this.system = read.system;
    this.title = read.title || undefined;
    this.owner = read.owner;
    this.lineage = optional(is.string(), this.#ownLineage)(lineage, "lineage");
    this.seal = optional(isKey)(seal, "seal");
    this.nonce = optional(isKey)(nonce, "nonce");
    this.#storedState = read.state;
    this.state = JSON.parse(this.#storedState);
  }

  static fromJSON(json: ConversationJson): Transcript {
    const transcript = new Transcript({ ...identityOf(json), seal: undefined });
    transcript.history.apply(readChange(json));
    return transcript;
  }

  /** The first record is a `ConversationJson`, and each other a change. It shares the event loop. */
  static async fromRecords(records: readonly unknown[], source: string): Promise<Transcript> {
    try {
      const changes = records as StoredChange[];
      const state = changes.findLast((change) => change?.state)?.state;
      const transcript = new Transcript({ ...identityOf(records[0] as ConversationJson), state });
      await applyAll(transcript.history, changes);
      for (const change of changes) transcript.#applyHeading(change);
      return transcript;
    } catch (cause) {
      if ((cause as KvchatError).code === "UNSUPPORTED") throw cause;
      throw new KvchatError("DAMAGED", `${source} is damaged: ${(cause as Error).message}`, { cause });
    }
  }

  static async open(journal: Journal, signal?: Signal): Promise<Transcript> {
    const transcript = await journal.read((records) => Transcript.fromRecords(records, nameOf(journal)), signal);
    transcript.journal = journal;
    return transcript;
  }

  /** A conversation of its own, with the same messages, which is in no store. */
  copy({
    id,
    system = this.system,
    title = this.title,
    owner = this.owner,
    state = this.state,
  }: Identity = {}): Transcript {
    const { createdAt, lineage, seal } = this;
    const copy = new Transcript({ id, system, title, owner, state, createdAt, lineage, seal });
    copy.history.apply(this.history.toChange());
    return copy;
  }

  toJSON(): ConversationJson {
    return this.#jsonWith(this.history.toChange());
  }

  /** Throws now what `commit` would throw after a turn's work. */
  checkState(): void {
    if (this.journal) stateText(this.state);
  }

  async storeIn(journal: Journal, signal: Signal): Promise<void> {
    this.nonce = randomUUID();
    await journal.create(this.#firstRecord(this.history.toChange()), signal);
    this.journal = journal;
  }

  /** Takes in what this process has written through other objects, or in a write that was given up on. */
  async catchUp(signal: Signal): Promise<News | undefined> {
    const { journal } = this;
    return journal?.follow((news) => this.#absorb(journal, news), signal);
  }

  /** The state is saved with every change. */
  async commit(change: Change, signal: Signal, heading: Heading = {}): Promise<void> {
    for (const { journal } = this; journal; ) {
      const state = stateText(this.state);
      const changed = state !== this.#storedState && { state: JSON.parse(state) };
      if (
        await journal.append(
          { ...writeChange(change, this.history.images), ...heading, ...changed } as JsonObject,
          signal,
        )
      ) {
        this.#storedState = state;
        break;
      }
      const news = await this.catchUp(signal);
      if (news === undefined || news.isWhole) throw journal.conflict();
    }
    this.history.apply(change);
    this.#applyHeading(heading);
  }

  /** Saves windows that were chosen ahead of time, unless the log has moved on. */
  async offer(windows: Change["windows"], signal: Signal): Promise<void> {
    const isStored = (await this.journal?.append(writeChange({ windows }) as JsonObject, signal)) ?? true;
    if (isStored) this.history.apply({ windows });
  }

  async clear(signal: Signal): Promise<void> {
    // A store without `replace` cannot check for other writers as it rewrites, so this write checks first.
    if (this.journal && !this.journal.store.replace) await this.commit({ clear: true, head: null }, signal);
    await this.rewrite(() => new History().toChange(), signal);
  }

  /** Replaces the history with what `remains` gives of it, and leaves no trace of the rest in the store. */
  async rewrite(remains: () => Change, signal: Signal): Promise<void> {
    for (;;) {
      const change = remains();
      const record = this.#firstRecord(change);
      if (!this.journal || (await this.journal.replace(record, signal))) {
        this.#storedState = JSON.stringify(record.state);
        return this.history.apply({ ...change, clear: true });
      }
      if (!(await this.catchUp(signal))) throw this.journal.conflict();
    }
  }

  async #absorb(journal: Journal, { records, isWhole }: News): Promise<void> {
    const changes = records.map(({ data }) => data as StoredChange);
    const whole = isWhole ? await Transcript.fromRecords(changes, nameOf(journal)) : undefined;
    // It may have been deleted, and its id used again.
    if (whole && (whole.createdAt !== this.createdAt || whole.nonce !== this.nonce)) throw journal.conflict();
    const lastState = (from: News["records"]): string =>
      JSON.stringify(from.findLast(({ data }) => data.state)?.data.state) ?? this.#storedState;
    const [base, stored] = [lastState(records.filter(({ isOwn }) => isOwn)), lastState(records)];
    if (!mergeStates(this.state, JSON.parse(base), JSON.parse(stored))) throw journal.conflict();
    this.#storedState = stored;
    if (whole) this.history.apply({ ...whole.history.toChange(), clear: true });
    else await applyAll(this.history, changes);
    for (const change of whole ? [{ system: whole.system ?? null, title: whole.title ?? null }] : changes)
      this.#applyHeading(change);
  }

  #applyHeading({ system, title }: Heading): void {
    if (system !== undefined) this.system = optional(is.string())(system ?? undefined, "system");
    if (title !== undefined) this.title = optional(is.string())(title ?? undefined, "title") || undefined;
  }

  get #ownLineage(): string {
    return `${this.createdAt} ${this.id}`;
  }

  #jsonWith(change: Change): ConversationJson {
    const { id, createdAt, system, title, owner, lineage } = this;
    const identity = {
      id,
      createdAt,
      system,
      ...(title && { title }),
      owner,
      ...(lineage !== this.#ownLineage && { lineage }),
    };
    return { version: 1, ...identity, state: JSON.parse(stateText(this.state)), ...writeChange(change) };
  }

  #firstRecord(change: Change): JsonObject {
    return {
      ...this.#jsonWith(change),
      ...(this.nonce && { nonce: this.nonce }),
      ...(this.seal && { seal: this.seal }),
    } as unknown as JsonObject;
  }
}

async function applyAll(history: History, changes: readonly StoredChange[]): Promise<void> {
  for (const { clear, messages = [], windows, head } of changes.map((change) => expectObject(change, "a record"))) {
    history.apply(readChange({ clear }));
    for (let first = 0; first < expectArray(messages, "messages").length; first += MESSAGES_AT_ONCE) {
      history.apply(readChange({ messages: messages.slice(first, first + MESSAGES_AT_ONCE) }, history.images));
      await breathe();
    }
    history.apply(readChange({ windows, head }));
  }
}

function identityOf(json: ConversationJson): Identity {
  const { version, id, createdAt } = expectObject(json, "a saved conversation");
  if (Number.isInteger(version) && version > 1)
    throw new KvchatError("UNSUPPORTED", `The conversation has format version ${version}; upgrade kvchat`);
  if (version !== 1) throw new KvchatError("INVALID_ARGUMENT", "This is not a kvchat conversation: it has no version");
  return { ...json, id: isKey(id, "id"), createdAt: isTime(createdAt, "createdAt") };
}

function nameOf({ key }: Journal): string {
  return `The stored conversation ${JSON.stringify(key.id)}`;
}
