import { randomUUID } from "node:crypto";
import type { Engine, GenerationOptions } from "../engine/engine";
import { checkGenerationOptions, generationOptionNames, MAX_MESSAGE_LENGTH } from "../engine/generation-options";
import { KvchatError } from "../errors";
import {
  expectArray,
  expectFunction,
  expectNumber,
  expectObject,
  expectOptions,
  expectString,
  invalid,
} from "../expect";
import { frozenJson, type JsonObject } from "../json";
import { breather, onAbort, Serial } from "../lifetime";
import type { WindowPolicy } from "../window/policy";
import type { Setting } from "../window/selector";
import { truncateHead } from "../window/truncate-head";
import { type ChangeJson, readChange, writeChange } from "./change-json";
import { type Branch, type Change, chain, History } from "./history";
import { Lookahead } from "./lookahead";
import { createMessage, type Message, type MessageInput, readMessageInput } from "./message";
import { Reply } from "./reply";
import { runTurn, type TurnInput } from "./turn";

export interface ConversationOptions {
  system?: string;
  /** Whose conversation this is. Past the system prompt, cached tokens are shared only within an owner. */
  owner?: string;
  /** Decides which messages the model sees. Default: `truncateHead()`. */
  window?: WindowPolicy;
  state?: JsonObject;
}

export interface SendOptions extends GenerationOptions, Pick<MessageInput, "pinned" | "metadata"> {}

export interface ConversationJson extends ChangeJson {
  version: 1;
  id: string;
  createdAt: number;
  system?: string;
  owner?: string;
  state: JsonObject;
}

const DEFAULT_WINDOW = truncateHead();
const MAX_OWNER_LENGTH = 512;

/**
 * A chat whose turns cost only their new tokens. It holds messages and no native resource, so any number
 * can share an engine. Calls that change it run in the order they were made.
 *
 * @example
 * const chat = new Conversation(engine, { system: "You help with orders." });
 * const { text } = await chat.send("My order is 1182.");
 */
export class Conversation {
  /** The application's own JSON, saved with the conversation and never shown to the model. */
  state: JsonObject;
  #id: string = randomUUID();
  #setting: Setting;
  readonly #history = new History();
  readonly #queue = new Serial();
  #lookahead: Lookahead | undefined;

  constructor(engine: Engine, options: ConversationOptions = {}) {
    if (typeof engine?.generate !== "function") throw invalid("an engine (await loadEngine)", "engine", engine);
    const known = ["system", "owner", "window", "state"] as const;
    const {
      system,
      owner,
      window = DEFAULT_WINDOW,
      state = {},
    } = expectOptions(options, "the conversation options", known);
    expectFunction(window?.select, "window.select");
    this.state = structuredClone(frozenJson(expectObject(state, "state"), "state"));
    this.#setting = {
      engine,
      policy: window,
      memo: new Map(),
      system: system === undefined ? undefined : expectString(system, "system", MAX_MESSAGE_LENGTH),
      owner: owner === undefined ? undefined : expectString(owner, "owner", MAX_OWNER_LENGTH),
      time: Date.now(),
      ...(window.kv === "shift" && { shiftGroup: this.#id }),
    };
  }

  /** Takes the result of `toJSON`, parsed or as text. Policies are code, so `window` is given again. */
  static fromJSON(
    engine: Engine,
    json: ConversationJson | string,
    options: Pick<ConversationOptions, "window"> = {},
  ): Conversation {
    const saved = expectObject(typeof json === "string" ? parseJson(json) : json, "a saved conversation");
    if (saved.version !== 1) throw invalid("1", "the version of a saved conversation", saved.version);
    const { system, owner, state } = saved;
    const chat = new Conversation(engine, {
      ...expectOptions(options, "the options", ["window"]),
      system,
      owner,
      state,
    });
    chat.#id = expectString(saved.id, "id");
    chat.#setting = { ...chat.#setting, time: expectNumber(saved.createdAt, "createdAt", 0, 8.64e15) };
    chat.#history.apply(readChange(saved));
    return chat;
  }

  get id(): string {
    return this.#id;
  }

  get system(): string | undefined {
    return this.#setting.system;
  }

  get owner(): string | undefined {
    return this.#setting.owner;
  }

  /** The current branch, without the system prompt: frozen, and never shortened by truncation. */
  get messages(): readonly Message[] {
    return this.#history.messages;
  }

  send(text: string, options: SendOptions = {}): Reply {
    return this.#reply(options, (about) => {
      const input = readMessageInput({ ...about, role: "user", content: text }, "the message");
      return () => ({ parent: this.#history.head, inputs: [input] });
    });
  }

  /** Answers a changed version of a user's message, on a new branch. */
  edit(messageId: string, text: string, options: SendOptions = {}): Reply {
    return this.#reply(options, (about) => () => {
      const { message, parent } = this.#history.find(messageId);
      if (message.role !== "user")
        throw invalid("a user's message (for a reply, use regenerate)", "edit", message.role);
      const { pinned = message.pinned, metadata = message.metadata } = about;
      return { parent, inputs: [readMessageInput({ role: "user", content: text, pinned, metadata }, "the message")] };
    });
  }

  /** Answers the last user message again, on a new branch; or for the first time, after `append`. */
  regenerate(options: GenerationOptions = {}): Reply {
    return this.#reply(options, () => () => {
      const view = this.#history.view(this.#history.head, []);
      const question = view.at(view.turnStart(view.length));
      if (question?.role !== "user") throw new KvchatError("INVALID_ARGUMENT", "There is no user message to answer");
      return { parent: question.id, inputs: [] };
    });
  }

  /** Adds messages without generating: all of them, or none. */
  async append(messages: MessageInput | readonly MessageInput[]): Promise<readonly Message[]> {
    const list = Array.isArray(messages) ? messages : [messages];
    const inputs = Array.from(expectArray(list, "messages"), (input, i) => readMessageInput(input, `message ${i + 1}`));
    return this.#change(async () => {
      const added: Message[] = [];
      const breathe = breather();
      for (const input of inputs) {
        added.push(createMessage({ ...input, tokens: await this.#setting.engine.countTokens(input.content) }));
        await breathe();
      }
      await this.#commit(chain(this.#history.head, added));
      return added;
    });
  }

  /**
   * Evaluates the history, and the start of the next message, ahead of `send`. Cheap enough to call on
   * every keystroke: the newest draft wins, and only its changed tail is evaluated.
   */
  async prefill(draft: string = ""): Promise<void> {
    expectString(draft, "draft", MAX_MESSAGE_LENGTH);
    await this.#queue.drained();
    await this.#lookAhead().prefill(draft);
  }

  /** Forgets every message on every branch. The system prompt and `state` stay. */
  clear(): Promise<void> {
    return this.#change(() => this.#commit({ clear: true, head: null }));
  }

  /** Every line that the conversation has taken; edits and regenerations lose nothing. */
  branches(): Branch[] {
    return this.#history.branches();
  }

  /** Goes on from any message on any branch, or from before the first with `null`. */
  checkout(messageId: string | null): Promise<void> {
    return this.#change(async () =>
      this.#commit({ head: messageId === null ? null : this.#history.find(messageId).message.id }),
    );
  }

  /** An independent copy of the finished turns, which shares their cached tokens. */
  fork(): Conversation {
    const { engine, system, owner, policy } = this.#setting;
    const copy = new Conversation(engine, { system, owner, window: policy, state: this.state });
    copy.#setting = { ...this.#setting, memo: new Map() };
    copy.#history.apply(this.#history.toChange());
    return copy;
  }

  toJSON(): ConversationJson {
    const { system, owner, time } = this.#setting;
    const state = frozenJson(expectObject(this.state, "state"), "state");
    return {
      version: 1,
      id: this.#id,
      createdAt: time,
      system,
      owner,
      state,
      ...writeChange(this.#history.toChange()),
    };
  }

  /** `plan` runs at the call, and what it returns when the turn's time has come. */
  #reply(
    options: SendOptions,
    plan: (about: Pick<MessageInput, "pinned" | "metadata">) => () => Pick<TurnInput, "parent" | "inputs">,
  ): Reply {
    const startedAt = performance.now();
    return new Reply(async (emit, signal, abort) => {
      const known = [...generationOptionNames, "pinned", "metadata"] as const;
      const { pinned, metadata, ...generation } = expectOptions(options, "the reply options", known);
      checkGenerationOptions(generation);
      const place = plan({ pinned, metadata });
      const stopListening = onAbort(generation.signal, () => queueMicrotask(abort));
      return this.#change(async () => {
        const turn = { ...place(), options: { ...generation, signal }, emit, startedAt };
        const { change, result } = await runTurn(this.#setting, this.#history, turn);
        await this.#commit(change);
        this.#lookAhead().startWhenIdle();
        return result;
      }).finally(stopListening);
    });
  }

  #change<T>(task: () => Promise<T>): Promise<T> {
    const cancelLookahead = (): void => {
      this.#lookahead?.cancel();
      this.#lookahead = undefined;
    };
    return this.#queue.run(() => {
      cancelLookahead();
      return task();
    });
  }

  async #commit(change: Change): Promise<void> {
    this.#history.apply(change);
  }

  #lookAhead(): Lookahead {
    this.#lookahead ??= new Lookahead(this.#setting, this.#history, (change, signal) =>
      this.#queue.run(async () => (signal.aborted ? undefined : this.#commit(change))),
    );
    return this.#lookahead;
  }
}

function parseJson(text: string): ConversationJson {
  try {
    return JSON.parse(text.replace(/^\uFEFF/, ""));
  } catch (cause) {
    throw new KvchatError("INVALID_ARGUMENT", `The saved conversation is not JSON: ${(cause as Error).message}`, {
      cause,
    });
  }
}
