import { randomUUID } from "node:crypto";
import type { ToolCall } from "../core/calls";
import {
  expectArray,
  expectObject,
  expectString,
  invalid,
  is,
  isText,
  type Options,
  optional,
  readOptions,
} from "../core/checks";
import type { Engine } from "../core/engine";
import { expectEngine } from "../core/engine";
import { hasCode, KvchatError } from "../core/errors";
import { type JsonObject, parseJson } from "../core/json";
import { type Message, type MessageInput, readMessageInput, unansweredCalls } from "../core/messages";
import { type Content, fieldsOf } from "../core/parts";
import { Reply } from "../core/reply";
import { withGrace, withSignals } from "../core/signals";
import { withSnapshot, writeSnapshot } from "../kv/snapshot-file";
import { measureInputs } from "../turn/counting";
import { type ReplyOptions, readReplyOptions } from "../turn/reply-options";
import type { Schema, ValueOf } from "../turn/tools/schema";
import { readTools } from "../turn/tools/tool";
import { type Behaviour, behaviourOptions, conductOf } from "./behaviour";
import type { OwnerLocation } from "./deletion";
import { deleteConversation, deleteOwner } from "./deletion";
import type { Change } from "./history";
import { type Branch, chain } from "./history";
import { Journal, type StoreLocation } from "./journal";
import type { Placement, ToolAnswer } from "./placement";
import * as place from "./placement";
import { Runner } from "./runner";
import { type ConversationJson, Transcript, transcriptOptions } from "./transcript";
import { withoutMessage } from "./without-message";

const conversationOptions = { ...transcriptOptions, ...behaviourOptions };
export interface ConversationOptions extends Behaviour, Options<typeof transcriptOptions> {}

const turnOptions = {
  /** Shown to the model just before the question, through all of this turn's steps, and never stored. */
  context: optional(isText),
  /** For this turn, in place of the conversation's. */
  tools: optional(readTools),
};
export interface TurnOptions<S extends Schema | undefined = undefined>
  extends ReplyOptions<S>,
    Options<typeof turnOptions> {}

export interface SendOptions<S extends Schema | undefined = undefined>
  extends TurnOptions<S>,
    Pick<MessageInput, "pinned" | "metadata"> {}

export interface OpenOrCreateOptions extends Omit<CreateOptions, "id"> {
  id: string;
}

export interface CreateOptions extends ConversationOptions, Pick<StoreLocation, "store" | "signal"> {
  /** Default: a random one. */
  id?: string;
  /** Starts from a copy of this conversation, such as a fork or a restored snapshot. */
  from?: Conversation<object>;
}

const callOptions = {
  /** Ends the call's wait for the store, or for earlier calls. */
  signal: optional(is.signal),
};
export interface CallOptions extends Options<typeof callOptions> {}

export type Answers = readonly ToolAnswer[];
export type MaybeSchema = Schema | undefined;
export type ReplyTo<S> = Reply<S extends undefined ? undefined : ValueOf<S>>;

/**
 * A chat whose turns cost only their new tokens. It holds messages and no native resource, so any number
 * can share an engine. Calls that change it run in the order they were made.
 *
 * @example
 * const chat = new Conversation(engine, { system: "You help with orders." });
 * const { text } = await chat.send("My order is 1182.");
 */
export class Conversation<State extends object = JsonObject> {
  #runner: Runner;
  #coldReason: string | undefined;
  /** Messages whose `erase` failed, perhaps after they had left the history. */
  #halfErased: Set<string> | undefined;

  constructor(engine: Engine, options: ConversationOptions = {}) {
    readOptions(conversationOptions, options, "the conversation options");
    const { system, owner, state, title, ...behaviour } = options;
    const transcript = new Transcript({ system, owner, state, title });
    this.#runner = new Runner(transcript, conductOf(engine, transcript, behaviour));
  }

  /** Takes the result of `toJSON`, parsed or as text. */
  static fromJSON<State extends object = JsonObject>(
    engine: Engine,
    json: ConversationJson | string,
    behaviour: Behaviour = {},
  ): Conversation<State> {
    const saved = typeof json === "string" ? parseJson<ConversationJson>(json, "The saved conversation") : json;
    const transcript = Transcript.fromJSON(saved);
    return Conversation.#of(new Runner(transcript, conductOf(engine, transcript, behaviour)));
  }

  /** A new conversation that is saved to `store` at every change. `CONFLICT` if the id is taken. */
  static async create<State extends object = JsonObject>(
    engine: Engine,
    options: CreateOptions,
  ): Promise<Conversation<State>> {
    const {
      store,
      id = randomUUID(),
      signal,
      from,
      system,
      owner,
      state,
      title,
      ...behaviour
    } = expectObject(options, "the options");
    if (from !== undefined && !(from instanceof Conversation)) throw invalid("a Conversation", "from", from);
    const identity = { id, system, owner, state, title };
    const journal = new Journal({ store, id, owner: owner === undefined ? from?.owner : owner, signal });
    const transcript = from ? from.#transcript.copy(identity) : new Transcript(identity);
    const conduct = conductOf(engine, transcript, behaviour);
    await withSignals([signal, engine.disposal], (either) => transcript.storeIn(journal, either));
    return Conversation.#of(new Runner(transcript, conduct));
  }

  /** `NOT_FOUND` if the store has no such conversation for this owner. */
  static async open<State extends object = JsonObject>(
    engine: Engine,
    options: StoreLocation & Behaviour,
  ): Promise<Conversation<State>> {
    const { store, id, owner, signal, ...behaviour } = expectObject(options, "the options");
    const journal = new Journal({ store, id, owner, signal });
    const transcript = await withSignals([signal, expectEngine(engine).disposal], (either) =>
      Transcript.open(journal, either),
    );
    return Conversation.#of(new Runner(transcript, conductOf(engine, transcript, behaviour)));
  }

  /** Opens the conversation, or creates it. `system`, `state`, `title` and `from` count only then. */
  static async openOrCreate<State extends object = JsonObject>(
    engine: Engine,
    options: OpenOrCreateOptions,
  ): Promise<Conversation<State>> {
    const { system: _system, state: _state, title: _title, from, ...location } = expectObject(options, "the options");
    const open = (): Promise<Conversation<State>> => Conversation.open(engine, { owner: from?.owner, ...location });
    return open().catch(async (missing) => {
      if (!hasCode(missing, "NOT_FOUND")) throw missing;
      // Another request may have created it meanwhile.
      return Conversation.create<State>(engine, options).catch((error) =>
        hasCode(error, "CONFLICT") ? open() : Promise.reject(error),
      );
    });
  }

  /**
   * Deletes a stored conversation, and then all that it and its forks left in any cache. Returns whether it existed.
   * If a cache fails, the messages are gone all the same, and calling this again finishes the job.
   */
  static delete(engine: Engine, location: StoreLocation): Promise<boolean> {
    return deleteConversation(engine, location);
  }

  /** The same for all of an owner's conversations, and for the owner's unstored chats in the caches. Returns how many. */
  static deleteOwner(engine: Engine, location: OwnerLocation): Promise<number> {
    return deleteOwner(engine, location);
  }

  /** Opens a file from `save`. If its KV state cannot be used, `coldReason` says why and the next turn rebuilds it. */
  static async restore<State extends object = JsonObject>(
    engine: Engine,
    path: string,
    behaviour: Behaviour = {},
  ): Promise<Conversation<State>> {
    return withSnapshot(expectString(path, "path"), async ({ conversation, kv }) => {
      const transcript = await Transcript.fromRecords([conversation], path);
      // Nothing in the file is believed beyond this conversation: neither its KV state, nor whose it says that it is.
      transcript.seal = randomUUID();
      const chat = Conversation.#of<State>(new Runner(transcript, conductOf(engine, transcript, behaviour)));
      if (typeof kv === "string") chat.#coldReason = kv;
      else if (engine.snapshots === undefined) chat.#coldReason = "This engine holds no KV state";
      else
        chat.#coldReason = await engine.snapshots.import(chat.#runner.nextPrompt(), kv).catch((error) => error.message);
      return chat;
    });
  }

  static #of<State extends object>(runner: Runner): Conversation<State> {
    const chat = new Conversation<State>(runner.conduct.setting.engine);
    chat.#runner = runner;
    return chat;
  }

  get id(): string {
    return this.#transcript.id;
  }

  get system(): string | undefined {
    return this.#transcript.system;
  }

  get title(): string | undefined {
    return this.#transcript.title;
  }

  get owner(): string | undefined {
    return this.#transcript.owner;
  }

  /** The application's own JSON, saved with each change and never shown to the model. */
  get state(): State {
    return this.#transcript.state as State;
  }

  set state(state: State | object) {
    this.#transcript.state = expectObject(state as JsonObject, "state");
  }

  /** The current branch, without the system prompt: frozen, and never shortened by truncation. */
  get messages(): readonly Message[] {
    return this.#transcript.history.messages;
  }

  /** The tool calls that wait for `answer`. */
  get pendingToolCalls(): ToolCall[] {
    return unansweredCalls(this.#transcript.history.view());
  }

  /** Why `restore` could not use the snapshot's KV state; undefined if it did. */
  get coldReason(): string | undefined {
    return this.#coldReason;
  }

  send<const S extends MaybeSchema = undefined>(content: Content, options: SendOptions<S> = {}): ReplyTo<S> {
    return this.#reply(() => {
      const { pinned, metadata, ...rest } = expectObject(options, "the reply options");
      const input = readMessageInput({ role: "user", ...fieldsOf(content), pinned, metadata }, "the message");
      return [rest, () => place.atEnd(this.#transcript.history, [input])];
    });
  }

  /** Answers a changed version of a user's message, on a new branch. Given only text, the message keeps its images. */
  edit<const S extends MaybeSchema = undefined>(
    id: string,
    content: Content,
    options: SendOptions<S> = {},
  ): ReplyTo<S> {
    return this.#reply(() => {
      const { pinned, metadata, ...rest } = expectObject(options, "the reply options");
      return [rest, () => place.edit(this.#transcript.history, id, { ...fieldsOf(content), pinned, metadata })];
    });
  }

  /** Answers the last user message again, on a new branch; or for the first time, after `append`. */
  regenerate<const S extends MaybeSchema = undefined>(options: TurnOptions<S> = {}): ReplyTo<S> {
    return this.#reply(() => [options, () => place.regeneration(this.#transcript.history)]);
  }

  /** Gives the results of all pending tool calls, and lets the model go on. */
  answer<const S extends MaybeSchema = undefined>(answers: Answers, options: TurnOptions<S> = {}): ReplyTo<S> {
    return this.#reply(() => [options, () => place.answers(this.#transcript.history, answers)]);
  }

  /** Adds messages without generating: all of them, or none. */
  async append(messages: MessageInput | readonly MessageInput[], options?: CallOptions): Promise<readonly Message[]> {
    const list = [...expectArray(Array.isArray(messages) ? messages : [messages], "messages")];
    return this.#runner.change(signalOf(options), async (signal) => {
      const added = await withGrace(signal, "countTokens", measureInputs(this.#runner.conduct.setting.engine, list));
      await this.#transcript.commit(chain(place.atEnd(this.#transcript.history, added).parent, added), signal);
      return added;
    });
  }

  /**
   * Evaluates the history, and the start of the next message, ahead of `send`. Cheap enough to call on
   * every keystroke: the newest draft wins, and only its changed tail is evaluated.
   */
  async prefill(draft: string = "", options?: CallOptions): Promise<void> {
    await this.#runner.prefill(isText(draft, "draft"), signalOf(options));
  }

  /** Erases every message on every branch, from the store and the caches too. The system prompt, title and `state` stay. */
  async clear(options?: CallOptions): Promise<void> {
    await this.#runner.change(signalOf(options), (signal) =>
      this.#runner.erasing(signal, () => this.#transcript.clear(signal)),
    );
  }

  /**
   * Erases one message from the history, the store and the caches, with any summary that drew on it. A call and its
   * results go together. Later messages stay, even if they quote it.
   */
  async erase(messageId: string, options?: CallOptions): Promise<void> {
    expectString(messageId, "messageId");
    await this.#runner.change(signalOf(options), async (signal) => {
      const { journal, history } = this.#transcript;
      if (journal && !journal.store.replace)
        throw new KvchatError("UNSUPPORTED", "erase needs a store with a replace method");
      this.#halfErased ??= new Set();
      if (history.has(messageId)) this.#halfErased.add(messageId);
      // An unknown message may be one that another object failed to erase from the caches, so that is done first.
      const remains = (): Change => (history.has(messageId) ? withoutMessage(history, messageId) : history.toChange());
      await this.#runner.erasing(signal, () => this.#transcript.rewrite(remains, signal));
      if (!this.#halfErased.delete(messageId)) history.find(messageId);
    });
  }

  /** Every line that the conversation has taken; edits and regenerations lose nothing. */
  branches(): Branch[] {
    return this.#transcript.history.branches();
  }

  /** Goes on from any message on any branch, or from before the first with `null`. */
  async checkout(messageId: string | null, options?: CallOptions): Promise<void> {
    await this.#runner.change(signalOf(options), async (signal) => {
      const head = messageId === null ? null : this.#transcript.history.find(messageId).message.id;
      await this.#transcript.commit({ head }, signal);
    });
  }

  /** An independent copy of the finished turns, which shares their cached tokens. It is in no store. */
  fork(): Conversation<State> {
    return Conversation.#of(this.#runner.fork());
  }

  /** Writes one file with the finished turns and their KV state. The old file stays until the new one is whole. */
  async save(path: string, options?: CallOptions): Promise<void> {
    expectString(path, "path");
    const read = () => ({ json: this.toJSON(), prompt: this.#runner.nextPrompt() });
    const { json, prompt } = await this.#runner.whenQuiet(signalOf(options), read);
    // The messages matter; they are saved even if the engine is gone.
    await writeSnapshot(
      path,
      json,
      await this.#runner.conduct.setting.engine.snapshots?.export(prompt).catch(() => undefined),
    );
  }

  /** Changes the system prompt from the next turn on, or removes it. That turn evaluates its whole window again. */
  async setSystem(system: string | undefined, options?: CallOptions): Promise<void> {
    const read = transcriptOptions.system(system, "system") ?? null;
    await this.#runner.change(signalOf(options), (signal) => this.#transcript.commit({}, signal, { system: read }));
  }

  /** Names the conversation in `store.list`, or removes its name. The model never sees it. */
  async setTitle(title: string | undefined, options?: CallOptions): Promise<void> {
    const read = transcriptOptions.title(title, "title") || null;
    await this.#runner.change(signalOf(options), (signal) => this.#transcript.commit({}, signal, { title: read }), {
      keepsWorkAhead: true,
    });
  }

  /** Stores `state` now, instead of with the next change. */
  async saveState(options?: CallOptions): Promise<void> {
    await this.#runner.change(signalOf(options), (signal) => this.#transcript.commit({}, signal), {
      keepsWorkAhead: true,
    });
  }

  /** Catches up with the store, as after `CONFLICT`. */
  async reload(options?: CallOptions): Promise<void> {
    await this.#runner.reload(signalOf(options));
  }

  toJSON(): ConversationJson {
    return this.#transcript.toJSON();
  }

  get #transcript(): Transcript {
    return this.#runner.transcript;
  }

  /** `prepare` runs at the call, and the function that it returns when the turn's time has come. */
  #reply<Value>(prepare: () => [TurnOptions<MaybeSchema>, () => Placement]): Reply<Value> {
    const startedAt = performance.now();
    return new Reply<unknown>(async (emit, signal) => {
      const [given, findPlace] = prepare();
      const { context, tools: ownTools, ...own } = expectObject(given, "the reply options");
      const { defaults, setting } = this.#runner.conduct;
      const turn = readOptions(turnOptions, { context, tools: ownTools }, "the reply options");
      const chosen = Object.entries(own).filter(([name, value]) => value !== undefined || !(name in defaults));
      const tools = turn.tools ?? setting.tools;
      const options = readReplyOptions({ ...defaults, ...Object.fromEntries(chosen) }, tools);
      return this.#runner.reply({ ...options, context: turn.context, tools, signal, emit, startedAt }, findPlace);
    }) as Reply<Value>;
  }
}

function signalOf(options: CallOptions = {}): AbortSignal | undefined {
  return readOptions(callOptions, options, "the options").signal;
}
