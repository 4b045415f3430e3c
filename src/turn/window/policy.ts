import { expectInteger, expectObject, is } from "../../core/checks";
import type { Claim } from "../../core/claims";
import type { GenerationOptions } from "../../core/generation-options";
import { frozenJson, type Json } from "../../core/json";
import { type PromptMessage, readMessageInput } from "../../core/messages";
import type { HistoryView } from "./history-view";

/** What the model sees: the system prompt, pinned turns, `lead`, then the history from `start` on. */
export interface Window {
  /** Moved forward to the next turn if it falls within one, but never past the current turn. */
  readonly start: number;
  /** Messages that stand in for those that left, such as a summary. */
  readonly lead?: readonly PromptMessage[];
  /** Indexes of earlier messages whose turns come back, for this reply only, just before the question. */
  readonly recalled?: readonly number[];
  /**
   * The policy's own. It is saved with the conversation, as are `start` and `lead`. Erasing a message before `start`
   * drops it and `lead`, so neither should hold the text of a later one.
   */
  readonly data?: Json;
}

/** A window as it is kept between turns. */
export interface SavedWindow extends Window {
  /** The `start` that the last reply reported. */
  readonly reported: number;
}

export const FIRST_WINDOW: SavedWindow = { start: 0, reported: 0 };

export function savedWindow({ recalled: _forOneReply, ...lasting }: Window, reported: number): SavedWindow {
  return { ...lasting, reported };
}

export interface WindowView {
  readonly history: HistoryView;
  /** The last choice on this branch. Returning it keeps the whole prefix cached. */
  readonly previous: Window;
  /** The tokens that the prompt may take, leaving room for the reply. */
  readonly budget: number;
  readonly contextSize: number;
  /** The call comes between turns, so that the next window can be evaluated in idle time. */
  readonly ahead: boolean;
  readonly signal: AbortSignal;
  /** Lasts from turn to turn, in this process, for indexes and the like. */
  readonly memo: Map<unknown, unknown>;
  /** @internal */
  readonly claim?: Claim;
  /** The exact length of the window's prompt, with the system prompt, tools and template. */
  measure(window: Window): Promise<number>;
  /** The window's messages, or those of them before the index `end`. */
  compose(window: Window, end?: number): PromptMessage[];
  /** The exact length of a prompt of other messages, after the same system prompt. */
  count(messages: readonly PromptMessage[]): Promise<number>;
  /** The engine's reply to such a prompt. It reuses the cache and leaves the history alone. */
  generate(messages: readonly PromptMessage[], options: GenerationOptions): Promise<string>;
}

/**
 * Derives the working window from the history, which it cannot change.
 *
 * @example
 * const lastThreeTurns: WindowPolicy = { select: ({ history }) => ({ start: Math.max(0, history.length - 5) }) };
 */
export interface WindowPolicy {
  /** `"shift"` moves cached tokens when turns leave, instead of evaluating them again. It is approximate. */
  readonly kv?: "exact" | "shift";
  select(view: WindowView): Window | Promise<Window>;
}

/** Leaves nothing out, and leaves it to the engine to refuse what does not fit: a remote one only estimates. */
export const WHOLE_HISTORY: WindowPolicy = { select: () => ({ start: 0 }) };

export const isPolicy = is.having<WindowPolicy>("select");

export function readWindow(window: Window): Window {
  const { start, lead, recalled, data } = expectObject(window, "a window");
  return {
    start: expectInteger(start, "a window's start", 0),
    ...(lead && { lead: is.list(readMessageInput)(lead, "a window's lead") }),
    ...(recalled && { recalled: is.list(is.integer(0))(recalled, "recalled") }),
    ...(data !== undefined && { data: frozenJson(data, "a window's data") }),
  };
}
