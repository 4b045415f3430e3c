import { is, type Options, optional, readOptions } from "../../core/checks";
import type { Window, WindowPolicy, WindowView } from "./policy";

const truncateOptions = {
  /** A limit on the prompt below the engine's window. */
  maxTokens: optional(is.amount(1)),
  maxMessages: optional(is.amount(1)),
  maxAgeMs: optional(is.amount(1)),
  /** The share of each limit that stays when one is passed. Default 2/3. */
  keep: optional(is.number(0, 1), 2 / 3),
  /** `"shift"` moves the cached tokens instead of evaluating them again: faster, but approximate. */
  kv: optional(is.oneOf(["exact", "shift"]), "exact"),
};
export interface TruncateHeadOptions extends Options<typeof truncateOptions> {}

type Limits = { tokens: number; messages: number; ageMs: number };

/** Drops the oldest turns, many at a time, so that the prefix then stays cached for many turns. */
export function truncateHead(options: TruncateHeadOptions = {}): WindowPolicy {
  const read = readOptions(truncateOptions, options, "truncateHead's options");
  const { maxTokens = Infinity, maxMessages: messages = Infinity, maxAgeMs: ageMs = Infinity, keep, kv } = read;
  return {
    kv,
    async select(view) {
      const { history, previous } = view;
      const limits = { tokens: Math.min(maxTokens, view.budget), messages: messages - (view.ahead ? 1 : 0), ageMs };
      const from = (start: number): Window => ({ ...previous, start });
      const fits = async (start: number, within: Limits): Promise<boolean> =>
        candidateStarts(view, within).includes(start) && (await view.measure(from(start))) <= within.tokens;
      if (await fits(previous.start, limits)) return previous;

      const latest = history.turnStart(history.length);
      // The system prompt, pinned turns and current turn cannot leave, so `keep` applies to the rest.
      const fixed = await view.measure(from(latest));
      const target = { tokens: fixed + keep * (limits.tokens - fixed), messages: keep * messages, ageMs: keep * ageMs };
      const starts = candidateStarts(view, target);
      const start = (await firstWhere(starts, (at) => fits(at, target))) ?? latest;
      // One long exchange may pass the target by itself, and the question is most likely about it.
      const preceding = Math.max(previous.start, history.turnStart(latest - 1));
      return from(start === latest && (await fits(preceding, limits)) ? preceding : start);
    },
  };
}

/** The turn starts that the messages' own sizes and ages allow, ascending. It reads at most a window. */
function candidateStarts({ history, previous }: WindowView, limits: Limits): number[] {
  const starts: number[] = [];
  const oldest = Date.now() - limits.ageMs;
  let tokens = 0;
  for (let index = history.length - 1; index >= previous.start; index--) {
    const { role, time, tokens: size } = history.at(index)!;
    // A template may leave out parts of a reply, such as its reasoning, so only measuring can rule one out.
    tokens += role === "assistant" ? 1 : Math.max(1, size - 2);
    if (tokens > limits.tokens || history.length - index > limits.messages || time < oldest) break;
    if (role === "user" || index === 0) starts.push(index);
  }
  return history.length === 0 ? [0] : starts.reverse();
}

/** Binary search: `holds` is false for some first items and true for the rest. */
export async function firstWhere<T>(items: readonly T[], holds: (item: T) => Promise<boolean>): Promise<T | undefined> {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (await holds(items[middle]!)) high = middle;
    else low = middle + 1;
  }
  return items[low];
}
