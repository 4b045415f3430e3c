import { type Change, chain, type History } from "../conversation/history";
import type { ToolCall } from "../core/calls";
import { hasCode } from "../core/errors";
import { addUsage, emptyUsage, type Generation, type ReplyEvent } from "../core/generation";
import { createMessage, type Message, type MessageInput, type Timings, unansweredCalls } from "../core/messages";
import { countMessage, measureMessage } from "./count-message";
import type { ReplyResult } from "./reply";
import type { TurnOptions } from "./reply-options";
import { asHandlersOf } from "./tools/reentry";
import { runCall } from "./tools/run-calls";
import { parseValue } from "./tools/schema";
import type { Window } from "./window/policy";
import { type Selection, type Setting, WindowSelector } from "./window/selector";

export interface TurnInput extends TurnOptions {
  /** The message that the turn follows. */
  parent: string | null;
  /** What the turn adds before its reply. */
  inputs: readonly MessageInput[];
  signal: AbortSignal;
  emit(event: ReplyEvent): void;
  /** `performance.now()` at the call. */
  startedAt: number;
}

interface Step extends Generation {
  message: Message;
  selection: Selection;
  selector: WindowSelector;
}

/** One turn: a reply, or a loop of tool calls and results that ends in one. It leaves the history as it is. */
export class Turn {
  readonly #added: Message[] = [];
  readonly #steps: Step[] = [];

  constructor(
    private readonly setting: Setting,
    private readonly history: History,
    private readonly input: TurnInput,
  ) {}

  async run(): Promise<{ change: Change; result: ReplyResult<unknown> }> {
    const { parent, inputs, maxSteps, signal, schema } = this.input;
    await this.#add(inputs);
    const before = this.history.windowAt(parent);
    let stopReason: Generation["stopReason"] | undefined;
    while (stopReason === undefined) {
      const step = await this.#generate(this.#steps.at(-1)?.selection.window ?? before).catch(async (error) => {
        if (!hasCode(error, "CONTEXT_OVERFLOW") || !(await this.#withholdLongestResult())) throw error;
      });
      if (step === undefined) continue;
      if (step.toolCalls) await this.#runCalls(step);
      if (!step.toolCalls || this.#pendingCalls().length > 0) stopReason = step.stopReason;
      else if (signal.aborted) stopReason = "aborted";
      else if (this.#steps.length === maxSteps) stopReason = "maxSteps";
    }

    const { message, selection, selector } = this.#steps.at(-1)!;
    const { recalled: _, ...kept } = selection.window;
    const view = this.history.view(parent, this.#added);
    const changed = selection.changedFrom(before) || before.reported !== kept.start;
    // At the question, so that a regeneration starts from it; after an answer, past any window saved since.
    const from = inputs[0]?.role === "tool" ? this.#added[0]! : view.at(view.turnStart(view.length))!;
    const windows = changed ? [{ at: from.id, window: { ...kept, reported: kept.start } }] : [];
    const usage = emptyUsage();
    for (const step of this.#steps) addUsage(usage, step.usage);
    const result = {
      text: this.#steps.map(({ text }) => text).join(""),
      reasoning: this.#steps.map(({ reasoning }) => reasoning).join(""),
      value: stopReason === "end" && schema ? await parseValue(schema, message.content) : undefined,
      toolCalls: this.#pendingCalls(),
      ...(this.input.generation.logprobs !== undefined && {
        logprobs: this.#steps.flatMap(({ logprobs }) => logprobs ?? []),
      }),
      stopReason,
      usage,
      steps: this.#steps.map((step) => step.usage),
      timings: this.#steps.length === 1 ? message.timings! : timingsOf(this.#steps, this.input.startedAt),
      window: {
        tokens: selection.tokens + message.tokens,
        size: this.setting.engine.contextSize,
        ...selector.report(selection.window, before.reported),
      },
      message,
    };
    return { change: { ...chain(parent, this.#added), windows }, result };
  }

  async #add(inputs: readonly MessageInput[]): Promise<void> {
    for (const input of inputs) this.#added.push(await measureMessage(this.setting.engine, input));
  }

  async #generate(previous: Window): Promise<Step> {
    const { engine } = this.setting;
    const { parent, generation, prompt, signal, emit } = this.input;
    const isFirst = this.#steps.length === 0;
    const startedAt = isFirst ? this.input.startedAt : performance.now();
    const toolChoice = isFirst || prompt.toolChoice === "none" ? prompt.toolChoice : undefined;
    const options = { ...generation, signal, prefix: isFirst ? generation.prefix : undefined };
    const selector = new WindowSelector(
      { ...this.setting, ...prompt, toolChoice },
      this.history.view(parent, this.#added),
      signal,
    );
    const reserved = options.prefix ? await engine.countTokens(options.prefix) : 0;

    let selection = await selector.select(previous, { reserved, maxTokens: options.maxTokens });
    const reply = await engine.generate(selection.request, options, {
      onEvent: emit,
      async shorten(replyTokens) {
        const shorter = await selector.shorten(selection, replyTokens);
        selection = shorter ?? selection;
        return shorter?.request;
      },
    });
    const { text, reasoning, toolCalls, stopReason, usage, tokenIds } = reply;
    const written = {
      role: "assistant" as const,
      content: text,
      ...(reasoning && { reasoning }),
      ...(toolCalls && { toolCalls: Object.freeze(toolCalls) }),
    };
    const message = createMessage({
      ...written,
      // An endpoint may report no usage, as for an aborted reply.
      tokens: tokenIds?.length ?? (usage.generatedTokens || (await countMessage(engine, written))),
      stopReason,
      timings: timingsOf([reply], startedAt),
      tokenIds,
    });
    this.#added.push(message);
    this.#steps.push({ ...reply, message, selection, selector });
    return this.#steps.at(-1)!;
  }

  /** While the handlers run, the engine can evaluate the end of the call and the start of its result. */
  async #runCalls({ selection: { request }, message }: Step): Promise<void> {
    const { engine, tools = [], owner } = this.setting;
    const { signal, emit } = this.input;
    const ahead = new AbortController();
    const next = { ...request, messages: [...request.messages, message], draft: "" };
    engine.whenIdle(() => engine.prepare(next, { signal: ahead.signal, background: true }), ahead.signal);
    const results = await asHandlersOf(this.history, () =>
      Promise.all(message.toolCalls!.map((call) => runCall(tools, { call, signal, owner }, emit))),
    );
    ahead.abort();
    await this.#add(results.filter((result) => result !== undefined));
  }

  /** The handler has run, so the turn is kept and the model told. False if no result is long. */
  async #withholdLongestResult(): Promise<boolean> {
    const results = this.#added.slice(this.input.inputs.length).filter(({ role }) => role === "tool");
    const [longest] = results.sort((a, b) => b.tokens - a.tokens);
    if (longest === undefined) return false;
    const content = `Error: The result has ${longest.tokens} tokens, too many to show`;
    const notice = await measureMessage(this.setting.engine, { role: "tool", toolCallId: longest.toolCallId, content });
    if (notice.tokens >= longest.tokens) return false;
    this.#added[this.#added.indexOf(longest)] = notice;
    return true;
  }

  #pendingCalls(): ToolCall[] {
    return unansweredCalls(this.#added);
  }
}

function timingsOf(steps: readonly Generation[], startedAt: number): Timings {
  const round = (value: number): number => Math.round(value * 10) / 10;
  let [tokens, streamed] = [0, 0];
  for (const { firstTokenAt = 0, lastTokenAt = 0, usage, stopReason } of steps) {
    // The token that ends a reply takes a step too, though it is not counted as generated.
    tokens += Math.max(0, usage.generatedTokens - (stopReason === "end" || stopReason === "toolCalls" ? 0 : 1));
    streamed += lastTokenAt - firstTokenAt;
  }
  const { firstTokenAt } = steps[0]!;
  return Object.freeze({
    ...(firstTokenAt !== undefined && { firstTokenMs: round(firstTokenAt - startedAt) }),
    totalMs: round(performance.now() - startedAt),
    tokensPerSecond: streamed > 0 ? round((1000 * tokens) / streamed) : 0,
  });
}
