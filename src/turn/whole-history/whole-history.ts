import { randomUUID } from "node:crypto";
import { isDeepStrictEqual } from "node:util";
import { digest } from "../../core/digest";
import type { Engine, Home } from "../../core/engine";
import { breathe } from "../../core/lifetime";
import { ENTRY_BYTES } from "../../core/lru";
import { Memo } from "../../core/memo";
import { freezeMessage, type Message, type MessageInput, type ReadMessage, splitContinued } from "../../core/messages";
import { countMessage } from "../counting";
import { Lookahead, SUPERSEDED } from "../lookahead";
import { type HistoryView, viewOf, viewWith } from "../window/history-view";
import { FIRST_WINDOW, type SavedWindow } from "../window/policy";
import type { Setting } from "../window/selector";
import { chatKey, hashAfter, hashHistory, lengthOf } from "./rolling-hash";

/** What a `Conversation` object would carry from one turn to the next. `time` is what the template takes for now. */
type Carried = { id: string; time: number; window: SavedWindow; memo?: Setting["memo"]; lookahead?: AbortController };

/** A message that was seen before. Its id is the rolling hash of the history up to it. */
interface Known {
  message: Message;
  /** A reply that came back as it was written. */
  isOwn?: true;
  /** On a reply: what the next turn starts from. */
  carried?: Carried;
  /** The turn that followed it. A retry finds its window here, as does a client that altered that turn's text. */
  next?: { asked: string; window: SavedWindow };
}

/** What a client does not send back. */
type Unsent = Partial<Pick<Message, "time" | "tokenIds">>;
/** What another process needs to go on after a reply, with what is unsent of each message in the window. */
type Note = { carried: Carried; unsent: Unsent[] };

const FIELDS = ["content", "reasoning", "toolCalls", "toolCallId"] as const;
const MEMO_BYTES = 32 * 2 ** 20;
/** One request must not push out all other chats. */
const REQUEST_BYTES = MEMO_BYTES / 4;
/** About what `recall`'s index takes for each character. */
const INDEX_BYTES = 16;
const memos = new WeakMap<Engine, Memo<Known>>();

/** The messages of one request, recognised as going on from the latest earlier turn that they contain. */
export class WholeHistory {
  readonly view: HistoryView;
  readonly carried: Required<Omit<Carried, "lookahead">>;
  readonly #lastReply: Known | undefined;
  readonly #latest: Known | undefined;

  private constructor(
    readonly home: Home,
    /** Tells a retry from another request after the same reply. */
    private readonly asked: string,
    private readonly known: readonly Known[],
    private readonly memo: Memo<Known>,
  ) {
    this.view = viewOf(known.length, lastingInstructions(known), (index) => known[index]?.message);
    this.#lastReply = known.findLast(({ message }) => message.role === "assistant");
    this.#latest = known.findLast(({ carried }) => carried);
    const { carried, next } = this.#latest ?? {};
    carried?.lookahead?.abort(SUPERSEDED);
    const { id = randomUUID(), time = new Date().setHours(0, 0, 0, 0), window = FIRST_WINDOW } = carried ?? {};
    const isPastNext = next && (this.#latest !== this.#lastReply || next.asked === asked);
    // An empty memo is not passed on, so that chats that merely open alike never share an index.
    const index = carried?.memo?.size ? carried.memo : new Map();
    this.carried = { id, time, window: isPastNext ? next.window : window, memo: index };
  }

  static async recognise(
    engine: Engine,
    given: readonly MessageInput[],
    whose: Home,
    system = "",
  ): Promise<WholeHistory> {
    const memo = memos.get(engine) ?? new Memo(MEMO_BYTES);
    memos.set(engine, memo);
    const hashed = await hashHistory(whose, given);
    const answered = given.findLastIndex(({ role }) => role === "assistant");
    const previous = { ...whose, cacheKey: chatKey(answered < 0 ? hashed : hashed.slice(0, answered)) };
    // If the client has altered the last reply or its question, the note is under the reply before.
    const replies = hashed.flatMap(({ id, input }) => (input.role === "assistant" ? id : []));
    const isKnown = answered < 0 || memo.get(replies.at(-1) ?? "", whose.claim);
    const note = isKnown ? undefined : await engine.blobs?.readNote<Note>(previous, replies.slice(-2));

    const known: Known[] = [];
    for (const [index, { id, input }] of hashed.entries()) {
      // A question is as old as this request, though another chat may have asked it before.
      const seen = index > answered ? undefined : memo.get(id, whose.claim);
      const isSame = seen && FIELDS.every((name) => isDeepStrictEqual(seen.message[name], input[name]));
      const unsent = seen?.message ?? note?.unsent[index - note.carried.window.start];
      const carried = index === answered && note ? note.carried : seen?.carried;
      known.push(isSame ? seen : { ...seen, message: await messageOf(engine, id, input, unsent), carried });
      await breathe();
    }
    const home = { ...whose, cacheKey: chatKey(hashed), previousCacheKey: previous.cacheKey };
    return new WholeHistory(home, digest(hashed.at(-1)?.id ?? "", system), known, memo);
  }

  /** Records the turn for the request that will continue or repeat it, and starts the work ahead. */
  async remember(setting: Setting, reply: Message, window: SavedWindow): Promise<void> {
    // Most clients drop the reasoning; one that has sent it back before will do so again.
    const reasoning = this.known.some(({ message }) => message.reasoning) ? reply.reasoning : undefined;
    // A message that the reply continued comes back joined to it.
    const { before, text } = splitContinued(this.known.map(({ message }) => message));
    const expected = { role: reply.role, content: text + reply.content, toolCalls: reply.toolCalls, reasoning };
    const id = hashAfter(before.at(-1)?.id, expected);
    const comesBackWhole = !text && reasoning === reply.reasoning;
    const message = await messageOf(
      setting.engine,
      id,
      expected,
      text ? undefined : reply,
      comesBackWhole ? reply.tokens : undefined,
    );
    const view = viewWith([message], viewOf(before.length, this.view.pinned, this.view.at));
    const [last, next] = [this.#lastReply, { asked: this.asked, window }];
    const altered = last?.isOwn ? undefined : last;
    const keep = (kept: SavedWindow): void => {
      carried.window = kept;
      const unsent = view.slice(kept.start).map(({ time, tokenIds }) => ({ time, tokenIds }));
      const note: Note = { carried: { id: carried.id, time: carried.time, window: kept }, unsent };
      for (const { id } of altered ? [message, altered.message] : [message])
        setting.engine.blobs?.writeNote(this.home, id, note);
      if (altered) next.window = kept;
    };
    const lookahead = new Lookahead(setting, view, window, keep);
    const carried = { ...this.carried, lookahead: lookahead.controller };
    const hasNewIndex = carried.memo.size > 0 && carried.memo !== this.#latest?.carried?.memo;
    if (last) Object.assign(last, { carried: { ...carried, window: last.carried?.window ?? carried.window }, next });
    keep(window);
    if (reply.stopReason !== "aborted") lookahead.startWhenIdle();
    const indexed = hasNewIndex ? view.slice(0, window.start).reduce((sum, each) => sum + lengthOf(each), 0) : 0;
    this.#add({ message, carried, isOwn: true }, Math.min(INDEX_BYTES * indexed, REQUEST_BYTES));
  }

  /** Adds the reply, and as many of the other new messages as a request may, the newest first. */
  #add(reply: Known, indexBytes: number): void {
    let room = REQUEST_BYTES;
    for (const known of [reply, ...this.known.toReversed()]) {
      const { id, parts, tokenIds = [] } = known.message;
      // Images would soon fill the memo, and their messages have nothing to add to what the client sends.
      if (room < 0 || parts || this.memo.get(id, this.home.claim) === known) continue;
      const bytes = 2 * lengthOf(known.message) + 8 * tokenIds.length + 4 * ENTRY_BYTES;
      this.memo.add(id, known, bytes + (known === reply ? indexBytes : 0), this.home.claim);
      room -= bytes;
    }
  }
}

async function messageOf(
  engine: Engine,
  id: string,
  input: MessageInput & Unsent,
  unsent?: Unsent,
  tokens?: number,
): Promise<Message> {
  const { time = Date.now(), tokenIds = input.tokenIds } = unsent ?? {};
  return freezeMessage({
    ...(input as ReadMessage),
    id,
    time,
    tokenIds,
    tokens: tokens ?? (await countMessage(engine, input)),
  });
}

/** The system messages that open the chat, and the latest other one. Some clients add one each turn, and cannot all stay. */
function lastingInstructions(known: readonly Known[]): number[] {
  const indexes = known.flatMap(({ message }, index) => (message.role === "system" ? index : []));
  return indexes.filter((index, count) => index === count || count === indexes.length - 1);
}
