import { randomUUID } from "node:crypto";
import { isDeepStrictEqual } from "node:util";
import type { Engine, Home } from "../../core/engine";
import { ENTRY_BYTES, Lru } from "../../core/lru";
import { freezeMessage, type Message, type MessageInput } from "../../core/messages";
import { toOpenAIMessage } from "../../core/openai-shape";
import { countMessage } from "../counting";
import { Lookahead } from "../lookahead";
import { type HistoryView, viewWith } from "../window/history-view";
import { FIRST_WINDOW, type SavedWindow } from "../window/policy";
import type { Setting } from "../window/selector";
import { chatKey, hashAfter, hashHistory, lengthOf } from "./rolling-hash";

/** What a `Conversation` object would carry from one turn to the next. */
interface Carried {
  id: string;
  /** What the template takes for now. */
  time: number;
  window: SavedWindow;
  memo?: Map<unknown, unknown>;
  lookahead?: AbortController;
}

/** A message that was seen before. Its id is the rolling hash of the history up to it. */
type Known = { message: Message; carried?: Carried };
/** What a client does not send back. */
type Unsent = Partial<Pick<Message, "time" | "tokenIds">>;
/** A reply's `Known` for other processes, with what is unsent of each message in its window. */
type Note = { carried: Carried; unsent: Unsent[] };

const MEMO_BYTES = 32 * 2 ** 20;
const memos = new WeakMap<Engine, Lru<string, Known>>();

/** The messages of one request, recognised as going on from the latest earlier turn that they contain. */
export class WholeHistory {
  readonly view: HistoryView;
  readonly carried: Required<Omit<Carried, "lookahead">>;

  private constructor(
    readonly home: Home,
    private readonly known: readonly Known[],
    private readonly memo: Lru<string, Known>,
  ) {
    this.view = viewWith(known.map(({ message }) => message));
    const retried = known.at(-1)?.carried;
    const continued = known.slice(0, -1).findLast(({ carried }) => carried)?.carried;
    // A plain reason, as the default one's stack trace would hold on to this whole request.
    for (const each of [retried, continued]) each?.lookahead?.abort("superseded");
    // Many chats open alike, so what looks like a retry, and a policy's memo, count only once messages have left.
    const latest = retried?.window.start ? retried : continued;
    const { id = randomUUID(), time = new Date().setHours(0, 0, 0, 0), window = FIRST_WINDOW } = latest ?? {};
    this.carried = { id, time, window, memo: (window.start > 0 && latest?.memo) || new Map() };
  }

  static async recognise(engine: Engine, given: readonly MessageInput[], owner?: string): Promise<WholeHistory> {
    const memo = memos.get(engine) ?? new Lru(MEMO_BYTES);
    memos.set(engine, memo);
    const hashed = await hashHistory(owner, given);
    const reply = hashed.findLast(({ input }) => input.role === "assistant");
    const previous = { owner, cacheKey: chatKey(reply ? hashed.slice(0, hashed.indexOf(reply)) : hashed) };
    const note = reply && !memo.get(reply.id) ? await engine.blobs?.readNote<Note>(previous, reply.id) : undefined;
    const known: Known[] = [];
    for (const [index, { id, input }] of hashed.entries()) {
      const { message: seen, carried = id === reply?.id ? note?.carried : undefined } = memo.get(id) ?? {};
      const isSame = seen && isDeepStrictEqual(toOpenAIMessage(seen), toOpenAIMessage(input));
      const unsent = seen ?? note?.unsent[index - note.carried.window.start];
      known.push({ message: isSame ? seen : await messageOf(engine, id, input, unsent), carried });
    }
    return new WholeHistory({ owner, cacheKey: chatKey(hashed), previousCacheKey: previous.cacheKey }, known, memo);
  }

  /** Records the turn for the request that will continue or repeat it, and starts the work ahead. */
  async remember(setting: Setting, reply: Message, window: SavedWindow): Promise<void> {
    // Most clients drop the reasoning; one that has sent it back before will do so again.
    const reasoning = this.known.some(({ message }) => message.reasoning) ? reply.reasoning : undefined;
    const expected = { role: reply.role, content: reply.content, toolCalls: reply.toolCalls, reasoning };
    const message = await messageOf(setting.engine, hashAfter(this.view.at(-1)?.id, expected), expected, reply);
    const next = viewWith([message], this.view);
    const keep = (kept: SavedWindow): void => {
      carried.window = kept;
      const unsent = next.slice(kept.start).map(({ time, tokenIds }) => ({ time, tokenIds }));
      const note: Note = { carried: { id: carried.id, time: carried.time, window: kept }, unsent };
      setting.engine.blobs?.writeNote(this.home, message.id, note);
    };
    const lookahead = new Lookahead(setting, next, window, keep);
    const carried = { ...this.carried, lookahead: lookahead.controller };
    keep(window);
    if (reply.stopReason !== "aborted") lookahead.startWhenIdle();
    // The question has its own copy, which work ahead leaves alone, for a retry or a client that alters the reply.
    const question = this.known.slice(-1).map((known) => ({ ...known, carried: { ...carried } }));
    for (const known of [...this.known, ...question, { message, carried }])
      this.memo.add(known.message.id, known, bytesOf(known.message));
    this.memo.trim();
  }
}

async function messageOf(engine: Engine, id: string, input: MessageInput & Unsent, unsent?: Unsent): Promise<Message> {
  const { time = Date.now(), tokenIds = input.tokenIds } = unsent ?? {};
  return freezeMessage({ ...input, id, time, tokenIds, tokens: await countMessage(engine, input) });
}

function bytesOf(message: Message): number {
  return 2 * lengthOf(message) + 8 * (message.tokenIds?.length ?? 0) + 4 * ENTRY_BYTES;
}
