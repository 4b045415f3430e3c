import type { Message, PromptMessage } from "../../core/messages";
import type { Outside } from "../../core/reply";
import type { HistoryView } from "./history-view";
import type { Window } from "./policy";

/** Moves `start` to a turn's first message, so that only whole turns leave and the current one stays. */
export function snapToTurn(history: HistoryView, window: Window): Window {
  const latest = history.turnStart(history.length);
  return { ...window, start: window.start === 0 ? 0 : Math.min(history.turnEnd(window.start - 1), latest) };
}

/** The indexes of the messages before `start` that stay because they, or their turns, are pinned. */
export function pinnedBefore(history: HistoryView, start: number): Set<number> {
  const kept = (index: number): number[] =>
    history.at(index)?.role === "system" ? [index] : turnAround(history, index);
  const indexes = history.pinned.filter((index) => index < start).flatMap(kept);
  return new Set(indexes.sort((a, b) => a - b));
}

function recalledIndexes(history: HistoryView, { start, recalled = [] }: Window): number[] {
  const pinned = pinnedBefore(history, start);
  const turns = recalled.filter((index) => index < start).flatMap((index) => turnAround(history, index));
  // A greeting that no user message precedes would put two replies in a row.
  const isAnswer = (index: number): boolean => history.at(history.turnStart(index))?.role === "user";
  return [...new Set(turns)].filter((index) => !pinned.has(index) && isAnswer(index)).sort((a, b) => a - b);
}

export function compose(history: HistoryView, window: Window, end: number = history.length): PromptMessage[] {
  const question = Math.min(end, Math.max(window.start, history.turnStart(history.length)));
  return [
    ...messagesAt(history, pinnedBefore(history, window.start)),
    ...(window.lead ?? []),
    ...history.slice(window.start, question),
    ...messagesAt(history, recalledIndexes(history, window)),
    ...history.slice(question, end),
  ];
}

export function outsideWindow(history: HistoryView, window: Window, lastReportedStart: number): Outside {
  const pinned = pinnedBefore(history, window.start);
  const recalled = messagesAt(history, recalledIndexes(history, window));
  const left = history.slice(lastReportedStart, window.start).filter((_, i) => !pinned.has(lastReportedStart + i));
  return { omitted: window.start - pinned.size - recalled.length, left, recalled };
}

function messagesAt(history: HistoryView, indexes: Iterable<number>): Message[] {
  return [...indexes].flatMap((index) => history.at(index) ?? []);
}

function turnAround(history: HistoryView, index: number): number[] {
  const start = history.turnStart(index);
  return Array.from({ length: history.turnEnd(index) - start }, (_, offset) => start + offset);
}
