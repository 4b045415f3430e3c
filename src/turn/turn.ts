import type { GenerationHooks, Watcher } from "../core/engine";
import { hasCode } from "../core/errors";
import { addUsage, type Emit, emptyUsage, type Generation, type StopReason } from "../core/generation";
import { type Message, type MessageInput, unansweredCalls } from "../core/messages";
import type { ReplyResult } from "../core/reply";
import { withGrace, withSignals } from "../core/signals";
import { timingsOf } from "../core/timings";
import { checkImages, measureMessage, refuseIfHopeless, replyMessage } from "./counting";
import { LongResults } from "./long-results";
import { Lookahead, SUPERSEDED } from "./lookahead";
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
  waiter?: string;
  signal: AbortSignal;
  emit: Emit;
  watcher?: Watcher;
  /** `performance.now()` at the call. */
  startedAt: number;
}

export type TurnOutcome = { added: readonly Message[]; window: SavedWindow; result: ReplyResult<unknown> };

/** One run of the model. */
type Step = Generation & { message: Message; selection: Omit<Selection, "request"> };

/** Runs a turn for any caller: a reply, or a loop of calls and results that ends in one. It changes no history. */
export async function runTurn(setting: Setting, input: TurnInput): Promise<TurnOutcome> {
  const { disposal } = setting.engine;
  const outcome = await withSignals([input.signal, input.generation.signal, disposal], (signal) =>
    withGrace(signal, "the application's code", new Turn(setting, { ...input, signal }).run()),
  );
  disposal?.throwIfAborted();
  return outcome;
}

class Turn {
  readonly #added: Message[] = [];
  readonly #steps: Step[] = [];
  readonly #results: LongResults;

  constructor(
    private readonly setting: Setting,
    private readonly input: TurnInput,
  ) {
    this.#results = new LongResults(setting.engine);
  }

  get #history(): HistoryView {
    return this.#results.shownIn(viewWith(this.#added, this.input.history));
  }

  async run(): Promise<TurnOutcome> {
    for (const input of this.input.inputs) {
      if (input.role === "user") await refuseIfHopeless(this.setting.engine, input);
      this.#added.push(await measureMessage(this.setting.engine, input));
    }
    for (;;) {
      const step = await this.#stepThatFits();
      this.#added.push(step.message);
      this.#steps.push(step);
      await this.#runCalls(step);
      const stopReason = this.#reasonToStop(step);
      if (stopReason && step.usage.generatedTokens === 0) await checkImages(this.setting.engine, this.#added);
      if (stopReason) return this.#outcome(step, stopReason);
    }
  }

  /** Tools have run even if their results are too long to show, so such a turn is kept, and the model is told. */
  async #stepThatFits(): Promise<Step> {
    const { signal, waiter } = this.input;
    for (;;) {
      try {
        return await this.#step();
      } catch (error) {
        if (signal.aborted && error === signal.reason) return this.#emptyStep("aborted");
        if (!hasCode(error, "CONTEXT_OVERFLOW") || waiter === undefined) throw error;
        if (await this.#results.makeRoom(this.#history)) continue;
        // Results must be recorded, or their calls would wait for ever.
        if (this.#history.at(-1)?.role === "tool") return this.#emptyStep("contextFull");
        throw error;
      }
    }
  }

  async #emptyStep(stopReason: StopReason): Promise<Step> {
    const reply = { text: "", stopReason, usage: emptyUsage() };
    const message = await replyMessage(this.setting.engine, reply, timingsOf([], this.input.startedAt));
    const window = this.#steps.at(-1)?.selection.window ?? this.input.window;
    return { ...reply, message, selection: { history: this.#history, window, tokens: 0 } };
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
      const shorter = await selector.shorten(selection, replyTokens).catch((error) => {
        if (!signal.aborted) throw error;
        return undefined;
      });
      selection = shorter ?? selection;
      return shorter?.request;
    };
    const reply = await engine.generate(selection.request, options, { ...this.input.watcher, onEvent: emit, shorten });
    return { ...reply, selection, message: await replyMessage(engine, reply, timingsOf([reply], startedAt)) };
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
    for (const result of results.flat()) this.#added.push(await this.#results.measure(result));
  }

  /** Undefined if every call has its result, and the model goes on. */
  #reasonToStop({ toolCalls, stopReason }: Step): StopReason | undefined {
    if (!toolCalls || unansweredCalls(this.#added).length > 0) return stopReason;
    if (this.input.signal.aborted) return "aborted";
    return this.#steps.length === this.input.maxSteps ? "maxSteps" : undefined;
  }

  async #outcome({ message, selection, stopString }: Step, stopReason: StopReason): Promise<TurnOutcome> {
    const { schema, generation, window: before, startedAt } = this.input;
    const steps = this.#steps;
    const result = {
      text: steps.map(({ text }) => text).join(""),
      reasoning: steps.map(({ reasoning }) => reasoning).join(""),
      value: stopReason === "end" && schema ? await parseValue(schema, message.content) : undefined,
      toolCalls: unansweredCalls(this.#added),
      ...(generation.logprobs !== undefined && { logprobs: steps.flatMap(({ logprobs = [] }) => logprobs) }),
      stopReason,
      ...(stopString !== undefined && { stopString }),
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
    // The application's own answers are kept whole; a handler's result is kept as the model saw it.
    const added = this.#added.map((each, index) =>
      index < this.input.inputs.length ? each : this.#results.shown(each),
    );
    return { added, window: savedWindow(selection.window, selection.window.start), result };
  }
}
