import type { Generation, GenerationOptions, ReplyEvent } from "../engine/engine";
import { type Setting, WindowSelector } from "../window/selector";
import { type Change, chain, type History } from "./history";
import { createMessage, type MessageInput, type Timings } from "./message";
import type { ReplyResult } from "./reply";

export interface TurnInput {
  /** The message that the turn follows. */
  parent: string | null;
  /** What the turn adds before its reply. */
  inputs: readonly MessageInput[];
  options: GenerationOptions & { signal: AbortSignal };
  emit(event: ReplyEvent): void;
  /** `performance.now()` at the call. */
  startedAt: number;
}

/** Runs one turn and returns its change to the history, which it leaves as it is. */
export async function runTurn(
  setting: Setting,
  history: History,
  { parent, inputs, options, emit, startedAt }: TurnInput,
): Promise<{ change: Change; result: ReplyResult }> {
  const { engine } = setting;
  const added = [];
  for (const input of inputs) added.push(createMessage({ ...input, tokens: await engine.countTokens(input.content) }));
  const view = history.view(parent, added);
  const before = history.windowAt(parent);
  const selector = new WindowSelector(setting, view, options.signal);
  const reserved = options.prefix ? await engine.countTokens(options.prefix) : 0;

  let selection = await selector.select(before, { reserved, maxTokens: options.maxTokens });
  const generation = await engine.generate(selection.request, options, {
    onEvent: emit,
    async shorten(replyTokens) {
      const shorter = await selector.shorten(selection, replyTokens);
      selection = shorter ?? selection;
      return shorter?.request;
    },
  });

  const { text, stopReason, usage, tokenIds } = generation;
  const timings = timingsOf(generation, startedAt);
  const tokens = tokenIds?.length ?? usage.generatedTokens;
  const message = createMessage({ role: "assistant", content: text, tokens, stopReason, timings, tokenIds });
  const { recalled: _, ...kept } = selection.window;
  const changed = selection.changedFrom(before) || before.reported !== kept.start;
  const question = view.at(view.turnStart(view.length));
  const windows = changed && question ? [{ at: question.id, window: { ...kept, reported: kept.start } }] : [];
  const window = {
    tokens: selection.tokens + tokens,
    size: engine.contextSize,
    ...selector.report(selection.window, before.reported),
  };
  return {
    change: { ...chain(parent, [...added, message]), windows },
    result: { text, stopReason, usage, timings, window, message },
  };
}

function timingsOf({ firstTokenAt, lastTokenAt = 0, usage, stopReason }: Generation, startedAt: number): Timings {
  const round = (value: number): number => Math.round(value * 10) / 10;
  // The token that ends a reply takes a step too, though it is not counted as generated.
  const steps = usage.generatedTokens - (stopReason === "end" ? 0 : 1);
  const streamed = firstTokenAt === undefined ? 0 : lastTokenAt - firstTokenAt;
  return Object.freeze({
    ...(firstTokenAt !== undefined && { firstTokenMs: round(firstTokenAt - startedAt) }),
    totalMs: round(performance.now() - startedAt),
    tokensPerSecond: streamed > 0 ? round((1000 * steps) / streamed) : 0,
  });
}
