import type { Engine } from "../core/engine";
import type { Message, MessageInput } from "../core/messages";
import { measureMessage } from "./counting";
import { tooLongNotice } from "./tools/run-calls";
import { compose } from "./window/compose";
import { type HistoryView, lastQuestion, viewOf } from "./window/history-view";

/** Shows the model a notice in place of each tool result that leaves a turn no room. */
export class LongResults {
  readonly #notices = new Map<Message | undefined, Message>();

  constructor(private readonly engine: Engine) {}

  /** One that no window could hold is not worth storing. */
  async measure(result: MessageInput): Promise<Message> {
    const message = await measureMessage(this.engine, result);
    return message.tokens < this.engine.contextSize ? message : this.#noticeFor(message);
  }

  shown(message: Message): Message {
    return this.#notices.get(message) ?? message;
  }

  shownIn(history: HistoryView): HistoryView {
    if (this.#notices.size === 0) return history;
    return viewOf(history.length, history.pinned, (index) => this.#notices.get(history.at(index)) ?? history.at(index));
  }

  /** Of the results that cannot leave the window, which are the last turn's and pinned turns'. False if none would help. */
  async withholdLongest(history: HistoryView): Promise<boolean> {
    const staying = compose(history, { start: history.turnStart(history.length) }) as Message[];
    const [longest] = staying.filter(({ role }) => role === "tool").sort((a, b) => b.tokens - a.tokens);
    const isQuestionAtFault =
      history.at(-1)?.role !== "tool" && (lastQuestion(history)?.tokens ?? 0) > (longest?.tokens ?? 0);
    if (longest === undefined || isQuestionAtFault || [...this.#notices.values()].includes(longest)) return false;
    const notice = await this.#noticeFor(longest);
    if (notice.tokens < longest.tokens) this.#notices.set(longest, notice);
    return notice.tokens < longest.tokens;
  }

  #noticeFor({ toolCallId, tokens }: Message): Promise<Message> {
    return measureMessage(this.engine, { role: "tool", toolCallId, content: tooLongNotice(`${tokens} tokens`) });
  }
}
