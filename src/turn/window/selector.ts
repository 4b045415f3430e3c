import type { Engine, PromptRequest } from "../../core/engine";
import { contextOverflow, throwIfAborted } from "../../core/errors";
import type { GenerationOptions } from "../../core/generation-options";
import type { PromptMessage } from "../../core/messages";
import { untilAborted, withSignals } from "../../core/signals";
import type { Tool } from "../tools/tool";
import { compose, snapToTurn } from "./compose";
import { withContext } from "./context";
import { type HistoryView, lastQuestion } from "./history-view";
import type { WindowView } from "./policy";
import { readWindow, WHOLE_HISTORY, type Window, type WindowPolicy } from "./policy";

/** About the tokens that a template puts around a question. */
const QUESTION_MARKUP = 16;

/** What stays the same from one turn of a conversation to the next. */
export interface Setting extends Omit<PromptRequest, "messages" | "draft"> {
  readonly engine: Engine;
  readonly policy: WindowPolicy;
  readonly memo: Map<unknown, unknown>;
  readonly tools: readonly Tool[];
  /** Shown before the question, in this turn alone. */
  readonly context?: string;
}

export function requestOf(setting: Setting, messages: readonly PromptMessage[]): PromptRequest {
  const { engine: _engine, policy: _policy, memo: _memo, context: _context, ...fixed } = setting;
  return { ...fixed, messages };
}

export type Selection = Readonly<{ history: HistoryView; window: Window; request: PromptRequest; tokens: number }>;

/** `reserved` tokens of the reply are certain, and up to `maxTokens` more may follow. */
type ReplyRoom = { reserved: number; maxTokens: number };

/** Runs a policy over one state of a history, and holds its answer to the rules that every window keeps. */
export class WindowSelector {
  /** Keeps each request's identity, by which the engine knows that it has built the prompt. */
  readonly #requests = new Map<string, PromptRequest>();

  constructor(
    private readonly setting: Setting,
    private readonly history: HistoryView,
    private readonly signal: AbortSignal,
    /** Given between turns. The model then works in the background, until `hurry` is aborted. */
    private readonly ahead?: { hurry: AbortSignal },
  ) {}

  async select(previous: Window, { reserved = 0, maxTokens }: Partial<ReplyRoom>): Promise<Selection> {
    const { contextSize } = this.setting.engine;
    const selection = await this.#choose(previous, contextSize - reserved - this.#headroom(maxTokens));
    if (selection.tokens + reserved < contextSize || this.ahead || this.setting.policy === WHOLE_HISTORY)
      return selection;
    const alone = await this.setting.engine.measure(this.#request([{ role: "user", content: "" }]));
    if (alone >= contextSize) throw contextOverflow("The system prompt", alone, contextSize);
    const isShortest = selection.window.start === this.history.turnStart(this.history.length);
    const what = isShortest ? "This turn, with the system prompt and pinned messages," : "The policy's window";
    throw contextOverflow(what, selection.tokens + reserved, contextSize);
  }

  /** A window that lets a reply go on after `replyTokens`, if the policy can find one. */
  async shorten(current: Selection, replyTokens: number): Promise<Selection | undefined> {
    const budget = this.setting.engine.contextSize - replyTokens - this.#headroom(undefined);
    const shorter = await this.#choose(current.window, budget);
    return shorter.tokens < current.tokens ? shorter : undefined;
  }

  /** Room for the reply; a longer one goes on after truncation. Between turns, for a question too. */
  #headroom(maxTokens: number | undefined): number {
    const { contextSize } = this.setting.engine;
    const usual = Math.min(512, Math.ceil(contextSize / 8));
    const reply = Math.min(maxTokens ?? usual, Math.ceil(contextSize / 4));
    if (!this.ahead) return reply;
    const likelyQuestion = 1.5 * (lastQuestion(this.history)?.tokens ?? 0) + QUESTION_MARKUP;
    return reply + Math.min(usual, Math.ceil(likelyQuestion));
  }

  async #choose({ start, lead, data }: Window, budget: number): Promise<Selection> {
    const { history, signal } = this;
    const { engine, policy, memo, claim } = this.setting;
    const view: WindowView = {
      history,
      previous: snapToTurn(history, { start, ...(lead && { lead }), ...(data !== undefined && { data }) }),
      budget,
      contextSize: engine.contextSize,
      ahead: this.ahead !== undefined,
      signal,
      memo,
      claim,
      measure: (window) => engine.measure(this.#requestFor(snapToTurn(history, window))),
      compose: (window, end) => compose(history, snapToTurn(history, window), end),
      count: (messages) => engine.measure(this.#request(messages)),
      generate: (messages, options) => this.#generate(this.#request(messages), options),
    };
    const window = snapToTurn(history, readWindow(await untilAborted(signal, () => policy.select(view))));
    const request = this.#requestFor(window);
    return { history, window, request, tokens: await engine.measure(request) };
  }

  async #generate(request: PromptRequest, options: GenerationOptions): Promise<string> {
    const hurry = this.ahead?.hurry.aborted ? undefined : this.ahead?.hurry;
    const { text, stopReason } = await withSignals([this.signal, hurry], (signal) =>
      this.setting.engine.generate(request, { ...options, signal }, { background: hurry !== undefined, direct: true }),
    );
    throwIfAborted(this.signal, "The turn");
    return stopReason === "aborted" && hurry?.aborted ? this.#generate(request, options) : text;
  }

  #requestFor(window: Window): PromptRequest {
    const key = JSON.stringify([window.start, window.lead ?? [], window.recalled ?? []]);
    const request = this.#requests.get(key) ?? {
      ...withContext(requestOf(this.setting, compose(this.history, window)), this.setting.context),
      ...(this.ahead && { draft: "" }),
    };
    this.#requests.set(key, request);
    return request;
  }

  /** For a policy's own questions to the model: the same prefix, and plain text for an answer. */
  #request(messages: readonly PromptMessage[]): PromptRequest {
    return { ...requestOf(this.setting, messages), cacheKey: undefined, toolChoice: "none", schema: undefined };
  }
}
