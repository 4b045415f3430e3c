import { randomUUID } from "node:crypto";
import type { ToolCall } from "../core/calls";
import { expectArray, expectObject, expectString, isText, type Options, readOptions } from "../core/checks";
import type { Engine, PromptRequest } from "../core/engine";
import { hasCode, KvchatError } from "../core/errors";
import { type JsonObject, parseJson } from "../core/json";
import { breather, settled } from "../core/lifetime";
import { type Message, type MessageInput, readMessageInput, unansweredCalls } from "../core/messages";
import { Serial } from "../core/serial";
import { readSnapshot, writeSnapshot } from "../kv/snapshot-file";
import { measureMessage } from "../turn/counting";
import { Lookahead, SUPERSEDED } from "../turn/lookahead";
import { Reply } from "../turn/reply";
import { type ReplyOptions, readReplyOptions } from "../turn/reply-options";
import { refuseFromHandler } from "../turn/tools/reentry";
import type { Schema, ValueOf } from "../turn/tools/schema";
import { runTurn } from "../turn/turn";
import { compose } from "../turn/window/compose";
import type { SavedWindow } from "../turn/window/policy";
import { requestOf, type Setting } from "../turn/window/selector";
import { type Behaviour, behaviourOptions, settingFor } from "./behaviour";
import { type Branch, chain } from "./history";
import { Journal, type StoreLocation } from "./journal";
import type { Placement, ToolAnswer } from "./placement";
import * as place from "./placement";
import { type ConversationJson, Transcript, transcriptOptions } from "./transcript";

const conversationOptions = { ...transcriptOptions, ...behaviourOptions };
export interface ConversationOptions extends Behaviour, Options<typeof transcriptOptions> {}

export interface SendOptions<S extends Schema | undefined = undefined>
  extends ReplyOptions<S>,
    Pick<MessageInput, "pinned" | "metadata"> {}

export interface CreateOptions extends ConversationOptions, Pick<StoreLocation, "store"> {
  /** Default: a random one. */
  id?: string;
  /** Starts from a copy of this conversation, such as a fork or a restored snapshot. */
  from?: Conversation;
}

type Answers = readonly ToolAnswer[];
type MaybeSchema = Schema | undefined;
type ReplyTo<S> = Reply<S extends undefined ? undefined : ValueOf<S>>;

/**
 * A chat whose turns cost only their new tokens. It holds messages and no native resource, so any number
 * can share an engine. Calls that change it run in the order they were made.
 *
 * @example
 * const chat = new Conversation(engine, { system: "You help with orders." });
 * const { text } = await chat.send("My order is 1182.");
 */
export class Conversation {
  #transcript: Transcript;
  #setting: Setting;
  #lookahead: Lookahead | undefined;
  #coldReason: string | undefined;
  readonly #queue = new Serial();

  constructor(engine: Engine, options: ConversationOptions = {}) {
    readOptions(conversationOptions, options, "the conversation options");
    const { system, owner, state, ...behaviour } = options;
    this.#transcript = new Transcript({ system, owner, state });
    this.#setting = settingFor(engine, this.#transcript, behaviour);
  }

  /** Takes the result of `toJSON`, parsed or as text. */
  static fromJSON(engine: Engine, json: ConversationJson | string, behaviour: Behaviour = {}): Conversation {
    const saved = typeof json === "string" ? parseJson<ConversationJson>(json, "The saved conversation") : json;
    return new Conversation(engine).#become(Transcript.fromJSON(saved), behaviour);
  }

  /** A new conversation that is saved to `store` at every change. `CONFLICT` if the id is taken. */
  static async create(engine: Engine, options: CreateOptions): Promise<Conversation> {
    const { store, id = randomUUID(), from, ...rest } = expectObject(options, "the options");
    const { system = from?.system, owner = from?.owner, state = from?.state, ...behaviour } = rest;
    const source = from === undefined ? undefined : from.#transcript;
    const journal = new Journal({ store, id, owner });
    const transcript = new Transcript({ id, system, owner, state, createdAt: source?.createdAt });
    const chat = new Conversation(engine).#become(transcript, behaviour);
    if (source) transcript.history.apply(source.history.toChange());
    await journal.append(transcript.toJSON() as unknown as JsonObject);
    transcript.journal = journal;
    return chat;
  }

  /** `NOT_FOUND` if the store has no such conversation for this owner. */
  static async open(engine: Engine, options: StoreLocation & Behaviour): Promise<Conversation> {
    const { store, id, owner, ...behaviour } = expectObject(options, "the options");
    return new Conversation(engine).#become(await load(new Journal({ store, id, owner })), behaviour);
  }

  /** Deletes a stored conversation and its private KV segments. Returns whether it existed. */
  static async delete(engine: Engine, location: StoreLocation): Promise<boolean> {
    const journal = new Journal(location);
    await engine.blobs?.forget({ owner: location.owner, cacheKey: location.id });
    return journal.delete();
  }

  /** Opens a file from `save`. If its KV state cannot be used, `coldReason` says why and the next turn rebuilds it. */
  static async restore(engine: Engine, path: string, behaviour: Behaviour = {}): Promise<Conversation> {
    const { conversation, kv } = await readSnapshot(expectString(path, "path"));
    const chat = new Conversation(engine).#become(await Transcript.fromRecords([conversation], path), behaviour);
    if (typeof kv === "string") chat.#coldReason = kv;
    else if (engine.snapshots === undefined) chat.#coldReason = "This engine holds no KV state";
    else chat.#coldReason = await engine.snapshots.import(chat.#nextPrompt(), kv).catch((error) => error.message);
    return chat;
  }

  get id(): string {
    return this.#transcript.id;
  }

  get system(): string | undefined {
    return this.#transcript.system;
  }

  get owner(): string | undefined {
    return this.#transcript.owner;
  }

  /** The application's own JSON, saved with each change and never shown to the model. */
  get state(): JsonObject {
    return this.#transcript.state;
  }

  set state(state: JsonObject) {
    this.#transcript.state = expectObject(state, "state");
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

  send<const S extends MaybeSchema = undefined>(text: string, options: SendOptions<S> = {}): ReplyTo<S> {
    return this.#reply(() => {
      const { pinned, metadata, ...rest } = expectObject(options, "the reply options");
      const input = readMessageInput({ role: "user", content: text, pinned, metadata }, "the message");
      return [rest, () => place.atEnd(this.#transcript.history, [input])];
    });
  }

  /** Answers a changed version of a user's message, on a new branch. */
  edit<const S extends MaybeSchema = undefined>(id: string, text: string, options: SendOptions<S> = {}): ReplyTo<S> {
    return this.#reply(() => {
      const { pinned, metadata, ...rest } = expectObject(options, "the reply options");
      return [rest, () => place.edit(this.#transcript.history, id, { content: text, pinned, metadata })];
    });
  }

  /** Answers the last user message again, on a new branch; or for the first time, after `append`. */
  regenerate<const S extends MaybeSchema = undefined>(options: ReplyOptions<S> = {}): ReplyTo<S> {
    return this.#reply(() => [options, () => place.regeneration(this.#transcript.history)]);
  }

  /** Gives the results of all pending tool calls, and lets the model go on. */
  answer<const S extends MaybeSchema = undefined>(answers: Answers, options: ReplyOptions<S> = {}): ReplyTo<S> {
    return this.#reply(() => [options, () => place.answers(this.#transcript.history, answers)]);
  }

  /** Adds messages without generating: all of them, or none. */
  async append(messages: MessageInput | readonly MessageInput[]): Promise<readonly Message[]> {
    const list = [...expectArray(Array.isArray(messages) ? messages : [messages], "messages")];
    return this.#change(async () => {
      const added: Message[] = [];
      const breathe = breather();
      for (const [index, input] of list.entries()) {
        added.push(await measureMessage(this.#setting.engine, readMessageInput(input, `message ${index + 1}`)));
        await breathe();
      }
      await this.#transcript.commit(chain(place.atEnd(this.#transcript.history, added).parent, added));
      return added;
    });
  }

  /**
   * Evaluates the history, and the start of the next message, ahead of `send`. Cheap enough to call on
   * every keystroke: the newest draft wins, and only its changed tail is evaluated.
   */
  async prefill(draft: string = ""): Promise<void> {
    isText(draft, "draft");
    refuseFromHandler(this.#transcript.history);
    // A change may start between the queue's end and this function's turn.
    while (this.#queue.tail) await this.#queue.tail;
    await this.#lookAhead().prefill(draft);
  }

  /** Forgets every message on every branch. The system prompt and `state` stay. */
  clear(): Promise<void> {
    return this.#change(async () => {
      await this.#transcript.commit({ clear: true, head: null });
      await this.#setting.engine.blobs?.forget(this.#setting);
    });
  }

  /** Every line that the conversation has taken; edits and regenerations lose nothing. */
  branches(): Branch[] {
    return this.#transcript.history.branches();
  }

  /** Goes on from any message on any branch, or from before the first with `null`. */
  checkout(messageId: string | null): Promise<void> {
    return this.#change(async () => {
      const head = messageId === null ? null : this.#transcript.history.find(messageId).message.id;
      await this.#transcript.commit({ head });
    });
  }

  /** An independent copy of the finished turns, which shares their cached tokens. It is in no store. */
  fork(): Conversation {
    const { system, owner, state, createdAt, history } = this.#transcript;
    const copy = new Conversation(this.#setting.engine);
    copy.#transcript = new Transcript({ system, owner, state, createdAt });
    copy.#transcript.history.apply(history.toChange());
    copy.#setting = { ...this.#setting, memo: new Map(), cacheKey: copy.id };
    return copy;
  }

  /** Writes one file with the finished turns and their KV state. The old file stays until the new one is whole. */
  async save(path: string): Promise<void> {
    expectString(path, "path");
    refuseFromHandler(this.#transcript.history);
    await settled(() => [this.#queue.tail]);
    const [json, prompt] = [this.toJSON(), this.#nextPrompt()];
    // The messages matter; they are saved even if the engine is gone.
    await writeSnapshot(path, json, await this.#setting.engine.snapshots?.export(prompt).catch(() => undefined));
  }

  /** Stores `state` now, instead of with the next change. */
  async saveState(): Promise<void> {
    refuseFromHandler(this.#transcript.history);
    await this.#queue.run(() => this.#transcript.commit({}));
  }

  /** Catches up with the store, as after `CONFLICT`. */
  reload(): Promise<void> {
    return this.#change(async () => {
      const { journal } = this.#transcript;
      if (journal === undefined) throw new KvchatError("INVALID_ARGUMENT", "The conversation is in no store");
      this.#transcript = await load(journal);
      const { policy: window, tools, reasoning, memo, engine } = this.#setting;
      this.#setting = { ...settingFor(engine, this.#transcript, { window, tools, reasoning }), memo };
    });
  }

  toJSON(): ConversationJson {
    return this.#transcript.toJSON();
  }

  #become(transcript: Transcript, behaviour: Behaviour): this {
    this.#transcript = transcript;
    this.#setting = settingFor(this.#setting.engine, transcript, behaviour);
    return this;
  }

  /** `prepare` runs at the call, and the function that it returns when the turn's time has come. */
  #reply<Value>(prepare: () => [ReplyOptions<MaybeSchema>, () => Placement]): Reply<Value> {
    const startedAt = performance.now();
    return new Reply<unknown>(async (emit, signal) => {
      const [given, findPlace] = prepare();
      const options = readReplyOptions(given, this.#setting.tools);
      return this.#change(async () => {
        this.#transcript.checkState();
        const [{ history }, placement] = [this.#transcript, findPlace()];
        const before = { history: history.view(placement.parent), window: history.windowAt(placement.parent) };
        const input = { ...before, ...placement, ...options, waiter: history, signal, emit, startedAt };
        const outcome = await runTurn(this.#setting, input);
        await this.#transcript.commit(place.changeOf(history, placement, outcome)).catch(async (error) => {
          // It was deleted meanwhile, and this turn has written its segments again.
          if (hasCode(error, "NOT_FOUND")) await this.#setting.engine.blobs?.forget(this.#setting);
          throw error;
        });
        this.#lookAhead().startWhenIdle();
        return outcome.result;
      });
    }) as Reply<Value>;
  }

  async #change<T>(task: () => Promise<T>): Promise<T> {
    refuseFromHandler(this.#transcript.history);
    return this.#queue.run(() => {
      this.#lookahead?.controller.abort(SUPERSEDED);
      this.#lookahead = undefined;
      return task();
    });
  }

  #lookAhead(): Lookahead {
    const { history } = this.#transcript;
    const keep = (window: SavedWindow, signal: AbortSignal): Promise<void> =>
      this.#queue.run(async () => {
        if (signal.aborted || history.head === null) return;
        await this.#transcript.commit({ windows: [{ at: history.head, window }] }, { withState: false });
      });
    this.#lookahead ??= new Lookahead(this.#setting, history.view(), history.windowAt(history.head), keep);
    return this.#lookahead;
  }

  /** The prompt up to where the next message's text will go. */
  #nextPrompt(): PromptRequest {
    const { history } = this.#transcript;
    return { ...requestOf(this.#setting, compose(history.view(), history.windowAt(history.head))), draft: "" };
  }
}

async function load(journal: Journal): Promise<Transcript> {
  const transcript = await journal.read((records) =>
    Transcript.fromRecords(records, `The stored conversation ${JSON.stringify(journal.key.id)}`),
  );
  transcript.journal = journal;
  return transcript;
}
