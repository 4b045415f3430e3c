import type { Message } from "../../core/messages";

/** The current branch, with the turn under way. Reading it costs only what is read. */
export interface HistoryView {
  readonly length: number;
  /** The indexes of pinned and system messages. */
  readonly pinned: readonly number[];
  at(index: number): Message | undefined;
  slice(from: number, to?: number): Message[];
  /** The index of the user message that begins the turn around `index`. */
  turnStart(index: number): number;
  /** The index of the next user message after `index`, or the length. */
  turnEnd(index: number): number;
}

export function viewOf(length: number, pinned: readonly number[], at: HistoryView["at"]): HistoryView {
  return {
    length,
    pinned,
    at: (index) => at(index < 0 ? length + index : index),
    slice: (from, to = length) => Array.from({ length: Math.min(to, length) - from }, (_, i) => at(from + i)!),
    turnStart: (index) => {
      let start = Math.max(0, Math.min(index, length - 1));
      while (start > 0 && at(start)?.role !== "user") start--;
      return start;
    },
    turnEnd: (index) => {
      let end = index + 1;
      while (end < length && at(end)?.role !== "user") end++;
      return end;
    },
  };
}

/** A view of `messages` as they are now, after those of `before`. */
export function viewWith([...messages]: readonly Message[], before: HistoryView): HistoryView {
  const { length, pinned } = before;
  const added = messages.flatMap((message, index) => (staysInWindow(message) ? length + index : []));
  const at: HistoryView["at"] = (index) => (index >= 0 && index < length ? before.at(index) : messages[index - length]);
  return viewOf(length + messages.length, [...pinned, ...added], at);
}

export function staysInWindow({ pinned, role }: Message): boolean {
  return pinned || role === "system";
}

/** The user message that began the last turn. */
export function lastQuestion(history: HistoryView): Message | undefined {
  return history.at(history.turnStart(history.length));
}
