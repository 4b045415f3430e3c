import type { Engine } from "../core/engine";
import type { Message, MessageInput } from "../core/messages";
import { MESSAGE_OVERHEAD } from "../engines/stateless";
import { checkImages, measureMessage, refuseIfHopeless } from "./counting";
import { tooLongNotice } from "./tools/run-calls";
import { compose } from "./window/compose";
import { type HistoryView, lastQuestion, viewOf } from "./window/history-view";

/** Shows the model a notice in place of each tool result that leaves a turn no room. */
export class LongResults {
  readonly #notices = new Map<Message | undefined, Message>();
  readonly #unpinned = new Set<number>();

  constructor(private readonly engine: Engine) {}

  /** One that no window could hold is not worth storing. */
  async measure(result: MessageInput): Promise<Message> {
    const isHopeless = await refuseIfHopeless(this.engine, result).then(
      () => false,
      () => true,
    );
    if (isHopeless) return this.#noticeFor(result, `${result.content.length} characters`);
    const message = await checkImages(this.engine, [result])
      .then(() => measureMessage(this.engine, result))
      .catch((error: Error) => {
        if (!result.parts) throw error;
        return measureMessage(this.engine, {
          role: "tool",
          toolCallId: result.toolCallId,
          content: `Error: ${error.message}`,
        });
      });
    return message.tokens < this.engine.contextSize ? message : this.#noticeFor(message, `${message.tokens} tokens`);
  }

  shown(message: Message): Message {
    return this.#notices.get(message) ?? message;
  }

  shownIn(history: HistoryView): HistoryView {
    if (this.#notices.size + this.#unpinned.size === 0) return history;
    const pinned = history.pinned.filter((index) => !this.#unpinned.has(index));
    return viewOf(history.length, pinned, (index) => this.#notices.get(history.at(index)) ?? history.at(index));
  }

  /** Returns whether it has made any room. */
  async makeRoom(history: HistoryView): Promise<boolean> {
    return (await this.#withholdLongest(history)) || this.#unpinLongLoop(history);
  }

  /** Of the results that cannot leave the window, which are the last turn's and pinned turns'. False if none would help. */
  async #withholdLongest(history: HistoryView): Promise<boolean> {
    const staying = compose(history, { start: history.turnStart(history.length) }) as Message[];
    const [longest] = staying.filter(({ role }) => role === "tool").sort((a, b) => b.tokens - a.tokens);
    const isQuestionAtFault =
      history.at(-1)?.role !== "tool" && (lastQuestion(history)?.tokens ?? 0) > (longest?.tokens ?? 0);
    if (longest === undefined || isQuestionAtFault || [...this.#notices.values()].includes(longest)) return false;
    const notice = await this.#noticeFor(longest, `${longest.tokens} tokens`);
    if (notice.tokens < longest.tokens) this.#notices.set(longest, notice);
    return notice.tokens < longest.tokens;
  }

  /** The last resort, since a pinned turn whose calls fill the window would end the conversation. */
  #unpinLongLoop(history: HistoryView): boolean {
    const index = history.pinned.find((at) => {
      const turn =
        history.turnEnd(at) < history.length ? history.slice(history.turnStart(at), history.turnEnd(at)) : [];
      const tokens = turn.reduce((sum, message) => sum + message.tokens + MESSAGE_OVERHEAD, 0);
      return turn.some(({ role }) => role === "tool") && tokens > this.engine.contextSize / 2;
    });
    if (index !== undefined) this.#unpinned.add(index);
    return index !== undefined;
  }

  #noticeFor({ toolCallId }: MessageInput, size: string): Promise<Message> {
    return measureMessage(this.engine, { role: "tool", toolCallId, content: tooLongNotice(size) });
  }
}
