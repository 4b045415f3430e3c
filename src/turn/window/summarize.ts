import { expectString, is, type Options, optional, readOptions } from "../../core/checks";
import type { Message, PromptMessage } from "../../core/messages";
import { isPolicy, type Window, type WindowPolicy, type WindowView } from "./policy";
import { firstWhere, truncateHead } from "./truncate-head";

export interface SummaryRequest {
  /** The summary of everything before `messages`, if there is one. */
  summary: string | undefined;
  messages: readonly Message[];
  maxTokens: number;
  signal: AbortSignal;
}

const INSTRUCTION =
  "Summarize our whole conversation so far. List every name, number, fact and decision in it. Be brief.";

const summarizeOptions = {
  /** Decides when turns leave. Default: `truncateHead()`. */
  policy: optional(isPolicy, truncateHead()),
  /** The room kept for the summary. Default: an eighth of the window, at most 512. */
  maxTokens: optional(is.integer(1)),
  /** What the engine is asked. */
  instruction: optional(is.string(), INSTRUCTION),
  /** Writes the summary instead of the engine. */
  write: optional(is.callback<(request: SummaryRequest) => string | Promise<string>>()),
};
export interface SummarizeOptions extends Options<typeof summarizeOptions> {}

interface Saved {
  /** The messages before this index are in the summary. */
  summarized?: number;
  /** The summary, while a long turn leaves no room for it. */
  withheld?: string;
  inner?: Window["data"];
}

/** The summary stands as a reply, never in the system prompt, since users' text went into it. */
const LEAD_IN = "Summarize our conversation so far.";
const LEAD_OVERHEAD = 32;

/** Replaces the turns that leave the window with a running summary, which is saved with the conversation. */
export function summarize(options: SummarizeOptions = {}): WindowPolicy {
  const { policy, instruction, write, maxTokens: room } = readOptions(summarizeOptions, options, "summarize's options");

  /** Extends the summary that `window` has over some more turns, as far as `end` at most. */
  async function extend(view: WindowView, window: Window, end: number, maxTokens: number): Promise<Window> {
    const { history, signal } = view;
    if (write) {
      const messages = history.slice(window.start, end);
      const summary = await write({ summary: window.lead?.[1]?.content, messages, maxTokens, signal });
      return { start: end, lead: leadOf(expectString(summary, "the summary")) };
    }
    const ask = (to: number): PromptMessage[] => [...view.compose(window, to), { role: "user", content: instruction }];
    const ends: number[] = [];
    for (let to = window.start, tokens = 0; to < end && tokens < view.contextSize; ) {
      const from = to;
      to = history.turnEnd(from);
      tokens += history.slice(from, to).reduce((sum, message) => sum + message.tokens + 1, 0);
      ends.unshift(to);
    }
    const to = await firstWhere(ends, async (at) => (await view.count(ask(at))) + maxTokens < view.contextSize);
    // A turn too long to summarise is passed over.
    if (to === undefined) return { ...window, start: history.turnEnd(window.start) };
    const summary = await view.generate(ask(to), { maxTokens, temperature: 0, frequencyPenalty: 0.2 });
    return { start: to, lead: summary.trim() === "" ? window.lead : leadOf(summary.trim()) };
  }

  return {
    kv: policy.kv,
    async select(view) {
      const { previous } = view;
      const maxTokens = room ?? Math.min(512, Math.ceil(view.contextSize / 8));
      const saved = previous.data as Saved | undefined;
      const lead = saved?.withheld === undefined ? previous.lead : leadOf(saved.withheld);
      const inner = { ...view, previous: { ...previous, lead, data: saved?.inner } };
      const measure = async (window: Window): Promise<number> =>
        window.start === previous.start
          ? view.measure(window)
          : (await view.measure({ ...window, lead: undefined })) + maxTokens + LEAD_OVERHEAD;
      const chosen = await policy.select({ ...inner, measure });
      const end = view.history.turnStart(chosen.start === 0 ? 0 : view.history.turnEnd(chosen.start - 1));
      const summarized = saved?.summarized ?? 0;
      let done: Window = { start: summarized, lead };
      try {
        while (done.start < end && !view.signal.aborted && (end !== previous.start || view.ahead))
          done = await extend(view, done, end, maxTokens);
      } catch {
        // The turn goes on with plain truncation, and the next summary takes in what this one missed.
      }
      const data = { summarized: done.start, inner: chosen.data };
      const whole = { ...chosen, lead: done.lead, data };
      if (done.lead === undefined || (await view.measure(whole)) <= view.budget) return whole;
      return { ...chosen, lead: undefined, data: { ...data, withheld: done.lead[1]?.content } };
    },
  };
}

function leadOf(summary: string): PromptMessage[] {
  return [
    { role: "user", content: LEAD_IN },
    { role: "assistant", content: summary },
  ];
}
