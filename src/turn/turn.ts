import type { GenerationHooks } from "../core/engine";
import { hasCode } from "../core/errors";
import { addUsage, type Emit, type Generation, type StopReason } from "../core/generation";
import { type Message, type MessageInput, unansweredCalls } from "../core/messages";
import { following } from "../core/signals";
import { measureMessage, replyMessage, timingsOf } from "./counting";
import { Lookahead, SUPERSEDED } from "./lookahead";
import type { ReplyResult } from "./reply";
import type { TurnOptions } from "./reply-options";
import { asHandlersOf } from "./tools/reentry";
import { runCall } from "./tools/run-calls";
import { parseValue } from "./tools/schema";
import { outsideWindow } from "./window/compose";
import { type HistoryView, viewWith } from "./window/history-view";
import { type SavedWindow, savedWindow } from "./window/policy";
import { type Selection, type Setting, WindowSelector } from "./window/selector";

export interface TurnInput extends TurnOptions {
  /** The messages before the turn, and the window that was last chosen for them. */
  history: HistoryView;
  window: SavedWindow;
  /** What the turn adds before its reply. */
  inputs: readonly MessageInput[];
  /** The conversation that waits for the tools' handlers. Without it, every call ends the turn. */
  waiter?: object;
  signal: AbortSignal;
  emit: Emit;
  /** `performance.now()` at the call. */
  startedAt: number;
}

export type TurnOutcome = { added: readonly Message[]; window: SavedWindow; result: ReplyResult<unknown> };

/** One run of the model. */
type Step = Generation & { message: Message; selection: Selection };

/** Runs a turn for any caller: a reply, or a loop of calls and results that ends in one. It changes no history. */
export function runTurn(setting: Setting, input: TurnInput): Promise<TurnOutcome> {
  const { controller, release } = following(input.signal, input.generation.signal);
  return new Turn(setting, { ...input, signal: controller.signal }).run().finally(release);
}

class Turn {
  readonly #added: Message[] = [];
  readonly #steps: Step[] = [];

  constructor(
    private readonly setting: Setting,
    private readonly input: TurnInput,
  ) {}

  get #history(): HistoryView {
    return viewWith(this.#added, this.input.history);
  }

  async run(): Promise<TurnOutcome> {
    await this.#add(this.input.inputs);
    for (;;) {
      const step = await this.#stepThatFits();
      await this.#runCalls(step);
      const stopReason = this.#reasonToStop(step);
      if (stopReason) return this.#outcome(step, stopReason);
    }
  }

  async #add(inputs: readonly MessageInput[]): Promise<void> {
    for (const input of inputs) this.#added.push(await measureMessage(this.setting.engine, input));
  }

  /** A handler has run even if its result is too long to show, so the turn is kept and the model is told. */
  async #stepThatFits(): Promise<Step> {
    try {
      return await this.#step();
    } catch (error) {
      const results = this.#added.slice(this.input.inputs.length).filter(({ role }) => role === "tool");
      const [longest] = results.sort((a, b) => b.tokens - a.tokens);
      if (!hasCode(error, "CONTEXT_OVERFLOW") || longest === undefined) throw error;
      const content = `Error: The result has ${longest.tokens} tokens, too many to show`;
      const notice = await measureMessage(this.setting.engine, {
        role: "tool",
        toolCallId: longest.toolCallId,
        content,
      });
      if (notice.tokens >= longest.tokens) throw error;
      this.#added[this.#added.indexOf(longest)] = notice;
      return this.#stepThatFits();
    }
  }

  async #step(): Promise<Step> {
    const { engine } = this.setting;
    const { generation, prompt, signal, emit } = this.input;
    const previous = this.#steps.at(-1);
    const startedAt = previous ? performance.now() : this.input.startedAt;
    const toolChoice = previous && prompt.toolChoice !== "none" ? undefined : prompt.toolChoice;
    const options = { ...generation, signal, prefix: previous ? undefined : generation.prefix };
    const reserved = options.prefix ? await engine.countTokens(options.prefix) : 0;

    const selector = new WindowSelector({ ...this.setting, ...prompt, toolChoice }, this.#history, signal);
    const window = previous?.selection.window ?? this.input.window;
    let selection = await selector.select(window, { reserved, maxTokens: options.maxTokens });
    const shorten: GenerationHooks["shorten"] = async (replyTokens) => {
      const shorter = await selector.shorten(selection, replyTokens);
      selection = shorter ?? selection;
      return shorter?.request;
    };
    const reply = await engine.generate(selection.request, options, { onEvent: emit, shorten });
    const step = { ...reply, selection, message: await replyMessage(engine, reply, timingsOf([reply], startedAt)) };
    this.#added.push(step.message);
    this.#steps.push(step);
    return step;
  }

  async #runCalls({ toolCalls, selection }: Step): Promise<void> {
    const { tools, owner } = this.setting;
    const { waiter, signal, emit } = this.input;
    if (!toolCalls || !waiter) return;
    // While the handlers run, the engine can evaluate the end of the call and the start of its result.
    const sameWindow = { ...this.setting, policy: { select: () => selection.window } };
    const lookahead = new Lookahead(sameWindow, this.#history, this.input.window);
    lookahead.startWhenIdle();
    const results = await asHandlersOf(waiter, () =>
      Promise.all(toolCalls.map((call) => runCall(tools, { call, signal, owner }, emit))),
    );
    lookahead.controller.abort(SUPERSEDED);
    await this.#add(results.flat());
  }

  /** Undefined if every call has its result, and the model goes on. */
  #reasonToStop({ toolCalls, stopReason }: Step): StopReason | undefined {
    if (!toolCalls || unansweredCalls(this.#added).length > 0) return stopReason;
    if (this.input.signal.aborted) return "aborted";
    return this.#steps.length === this.input.maxSteps ? "maxSteps" : undefined;
  }

  async #outcome({ message, selection }: Step, stopReason: StopReason): Promise<TurnOutcome> {
    const { schema, generation, window: before, startedAt } = this.input;
    const steps = this.#steps;
    const result = {
      text: steps.map(({ text }) => text).join(""),
      reasoning: steps.map(({ reasoning }) => reasoning).join(""),
      value: stopReason === "end" && schema ? await parseValue(schema, message.content) : undefined,
      toolCalls: unansweredCalls(this.#added),
      ...(generation.logprobs !== undefined && { logprobs: steps.flatMap(({ logprobs = [] }) => logprobs) }),
      stopReason,
      usage: steps.map(({ usage }) => usage).reduce(addUsage),
      steps: steps.map(({ usage }) => usage),
      timings: (steps.length === 1 && message.timings) || timingsOf(steps, startedAt),
      window: {
        tokens: selection.tokens + message.tokens,
        size: this.setting.engine.contextSize,
        ...outsideWindow(selection.history, selection.window, before.reported),
      },
      message,
    };
    return { added: this.#added, window: savedWindow(selection.window, selection.window.start), result };
  }
}
