import { expectString } from "../core/checks";
import type { Engine, GenerationHooks, PromptRequest } from "../core/engine";
import type { Generation } from "../core/generation";
import type { GenerationOptions } from "../core/generation-options";
import { withGrace, withSignals } from "../core/signals";
import { BaseEngine } from "./base-engine";

/** A usual template's tokens around each message. */
export const MESSAGE_OVERHEAD = 4;
/** Hosted models differ, and cannot be asked. */
const IMAGE_TOKENS = 1024;
const MAX_IDLE_TASKS = 64;

export type Abortable = GenerationOptions & { signal: AbortSignal };

/** What engines without a KV cache of their own have in common. */
export abstract class StatelessEngine extends BaseEngine implements Engine {
  constructor(
    contextSize: number,
    private readonly count: (text: string) => Promise<number>,
  ) {
    super(contextSize, MAX_IDLE_TASKS);
  }

  protected abstract reply(request: PromptRequest, options: Abortable, hooks: GenerationHooks): Promise<Generation>;

  async countTokens(text: string): Promise<number> {
    return this.count(expectString(text, "text"));
  }

  async countImage(): Promise<number> {
    return IMAGE_TOKENS;
  }

  /** A message of a history knows its own count, so only what is new is counted. */
  async measure({ system, messages, tools = [], draft }: PromptRequest): Promise<number> {
    const texts = [system, draft, tools.length > 0 && JSON.stringify(tools)];
    let total = MESSAGE_OVERHEAD * (messages.length + 2);
    for (const { tokens, content } of messages) total += tokens ?? (await this.countTokens(content));
    for (const text of texts) if (text) total += await this.countTokens(text);
    return total;
  }

  async generate(request: PromptRequest, options: GenerationOptions, hooks: GenerationHooks): Promise<Generation> {
    this.closing.signal.throwIfAborted();
    const generation = await withSignals([options.signal, this.disposal], (signal) =>
      this.track(withGrace(signal, "the engine's reply", this.reply(request, { ...options, signal }, hooks))),
    );
    this.closing.signal.throwIfAborted();
    return generation;
  }

  /** There is nothing to evaluate ahead. */
  async prepare(): Promise<void> {}

  protected work(): { computing?: undefined } {
    return {};
  }

  protected async release(): Promise<void> {
    await Promise.allSettled(this.turns);
  }
}
