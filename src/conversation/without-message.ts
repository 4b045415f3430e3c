import type { SavedWindow } from "../turn/window/policy";
import type { Change, History } from "./history";

/**
 * The history without one message. A reply that has calls leaves with their results, on every branch, and a result
 * leaves with that reply. What followed moves up.
 */
export function withoutMessage(history: History, messageId: string): Change {
  let first = history.find(messageId);
  while (first.message.role === "tool" && first.parent !== null) first = history.find(first.parent);
  const index = history.view(first.parent).length;
  const { added, windows, head } = history.toChange();

  // Parents come before their children. For each message from the first on: how many above it, or itself, leave.
  const counts = new Map([[first.message.id, 1]]);
  const leaving = new Set([first.message.id]);
  const saved = new Map(windows.map(({ at, window }) => [at, window]));
  for (const { message, parent } of added) {
    const above = counts.get(parent ?? "");
    if (parent === null || above === undefined) continue;
    const followsDirectly = leaving.has(parent);
    if (followsDirectly && message.role === "tool") leaving.add(message.id);
    else if (followsDirectly && saved.size > 0) saved.set(message.id, history.windowAt(message.id));
    counts.set(message.id, above + Number(leaving.has(message.id)));
  }

  const placeOf = (id: string | null): string | null => (id !== null && leaving.has(id) ? first.parent : id);
  const staying = added.filter(({ message }) => !leaving.has(message.id));
  return {
    added: staying.map(({ message, parent }) => ({ message, parent: placeOf(parent) })),
    windows: [...saved]
      .filter(([at]) => !leaving.has(at))
      .map(([at, window]) => ({ at, window: windowWithout(window, index, counts.get(at) ?? 0) })),
    head: placeOf(head),
  };
}

/** A window's `lead` and `data` stand for the messages before its start, so they go if any of those does. */
function windowWithout(window: SavedWindow, index: number, count: number): SavedWindow {
  if (count === 0 || window.start <= index) return window;
  const moved = (place: number): number => (place <= index ? place : Math.max(index, place - count));
  return { start: moved(window.start), reported: moved(window.reported) };
}
