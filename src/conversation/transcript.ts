import { randomUUID } from "node:crypto";
import { expectArray, expectObject, isKey, isOwner, isText, isTime, optional, readOptions } from "../core/checks";
import { KvchatError } from "../core/errors";
import { frozenJson, type JsonObject } from "../core/json";
import { breather } from "../core/lifetime";
import { type ChangeJson, readChange, writeChange } from "./change-json";
import { type Change, History } from "./history";
import type { Journal } from "./journal";

export interface ConversationJson extends ChangeJson {
  version: 1;
  id: string;
  createdAt: number;
  system?: string;
  owner?: string;
  state: JsonObject;
}

export const transcriptOptions = {
  system: optional(isText),
  /** Whose conversation this is. Past the system prompt, cached tokens are shared only within an owner. */
  owner: isOwner,
  state: optional(stateText, {}),
};

type Identity = Partial<Pick<ConversationJson, "id" | "createdAt" | "system" | "owner" | "state">>;

const MESSAGES_AT_ONCE = 200;

/** All of a conversation that is saved. With a journal, a change reaches the store before it reaches memory. */
export class Transcript {
  readonly id: string;
  readonly createdAt: number;
  readonly system: string | undefined;
  readonly owner: string | undefined;
  readonly history: History = new History();
  state: JsonObject;
  journal: Journal | undefined;
  #storedState: string;

  constructor({ id = randomUUID(), createdAt = Date.now(), system, owner, state }: Identity) {
    const read = readOptions(transcriptOptions, { system, owner, state }, "the conversation options");
    this.id = isKey(id, "id");
    this.createdAt = isTime(createdAt, "createdAt");
    this.system = read.system;
    this.owner = read.owner;
    this.#storedState = read.state;
    this.state = JSON.parse(this.#storedState);
  }

  static fromJSON(json: ConversationJson): Transcript {
    const transcript = new Transcript(identityOf(json));
    transcript.history.apply(readChange(json));
    return transcript;
  }

  /** The first record is a `ConversationJson`, and each other a change. It shares the event loop. */
  static async fromRecords(records: readonly unknown[], source: string): Promise<Transcript> {
    try {
      const changes = records as (ChangeJson & { state?: JsonObject })[];
      const state = changes.findLast((change) => change?.state)?.state;
      const transcript = new Transcript({ ...identityOf(records[0] as ConversationJson), state });
      const breathe = breather();
      for (const { clear, messages = [], windows, head } of changes.map((change) => expectObject(change, "a record"))) {
        transcript.history.apply(readChange({ clear }));
        for (let first = 0; first < expectArray(messages, "messages").length; first += MESSAGES_AT_ONCE) {
          transcript.history.apply(readChange({ messages: messages.slice(first, first + MESSAGES_AT_ONCE) }));
          await breathe();
        }
        transcript.history.apply(readChange({ windows, head }));
      }
      return transcript;
    } catch (cause) {
      if ((cause as KvchatError).code === "UNSUPPORTED") throw cause;
      throw new KvchatError("DAMAGED", `${source} is damaged: ${(cause as Error).message}`, { cause });
    }
  }

  toJSON(): ConversationJson {
    const { id, createdAt, system, owner } = this;
    const state = JSON.parse(stateText(this.state));
    return { version: 1, id, createdAt, system, owner, state, ...writeChange(this.history.toChange()) };
  }

  /** Throws now what `commit` would throw after a turn's work. */
  checkState(): void {
    if (this.journal) stateText(this.state);
  }

  /** The state is saved with every change but one that only prepares a window. */
  async commit(change: Change, { withState = true }: { withState?: boolean } = {}): Promise<void> {
    if (this.journal) {
      const state = withState ? stateText(this.state) : this.#storedState;
      const changed = state !== this.#storedState && { state: JSON.parse(state) };
      await this.journal.append({ ...writeChange(change), ...changed } as JsonObject);
      this.#storedState = state;
    }
    this.history.apply(change);
  }
}

function identityOf(json: ConversationJson): Identity {
  const { version, id, createdAt } = expectObject(json, "a saved conversation");
  if (Number.isInteger(version) && version > 1)
    throw new KvchatError("UNSUPPORTED", `The conversation has format version ${version}; upgrade kvchat`);
  if (version !== 1) throw new KvchatError("INVALID_ARGUMENT", "This is not a kvchat conversation: it has no version");
  return { ...json, id: isKey(id, "id"), createdAt: isTime(createdAt, "createdAt") };
}

function stateText(state: JsonObject): string {
  return JSON.stringify(frozenJson(expectObject(state, "state"), "state"));
}
