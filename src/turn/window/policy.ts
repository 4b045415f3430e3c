import { expectArray, expectInteger, expectObject } from "../../core/expect";
import type { GenerationOptions } from "../../core/generation-options";
import { frozenJson, type Json } from "../../core/json";
import { type Message, type PromptMessage, readMessageInput } from "../../core/messages";
import { is } from "../../core/options";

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

/** What the model sees: the system prompt, pinned turns, `lead`, then the history from `start` on. */
export interface Window {
  /** Moved forward to the next turn if it falls within one, but never past the current turn. */
  readonly start: number;
  /** Messages that stand in for those that left, such as a summary. */
  readonly lead?: readonly PromptMessage[];
  /** Indexes of earlier messages whose turns come back, for this reply only, just before the question. */
  readonly recalled?: readonly number[];
  /** The policy's own. It is saved with the conversation, as are `start` and `lead`. */
  readonly data?: Json;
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
  /** Lives as long as this `Conversation` object, for indexes and the like. */
  readonly memo: Map<unknown, unknown>;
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

export const isPolicy = is.having<WindowPolicy>("select");

export function readWindow(window: Window): Window {
  const { start, lead, recalled, data } = expectObject(window, "a window");
  return {
    start: expectInteger(start, "a window's start", 0),
    ...(lead && {
      lead: expectArray(lead, "a window's lead").map((message) => readMessageInput(message, "a lead message")),
    }),
    ...(recalled && {
      recalled: expectArray(recalled, "recalled").map((index) => expectInteger(index, "a recalled index", 0)),
    }),
    ...(data !== undefined && { data: frozenJson(data, "a window's data") }),
  };
}
