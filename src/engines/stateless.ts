import { setMaxListeners } from "node:events";
import type { Engine, GenerationHooks, PromptRequest } from "../core/engine";
import { disposed } from "../core/errors";
import type { Generation } from "../core/generation";
import type { GenerationOptions } from "../core/generation-options";
import { following, keepAlive } from "../core/lifetime";
import { IdleQueue } from "./idle-queue";

/** A usual template's tokens around each message. */
const MESSAGE_OVERHEAD = 4;
const MAX_IDLE_TASKS = 64;

/** What engines without a KV cache of their own have in common. */
export abstract class StatelessEngine implements Engine {
  readonly #turns = new Set<Promise<unknown>>();
  readonly #closing = new AbortController();
  readonly #idleQueue = new IdleQueue(MAX_IDLE_TASKS, async () => {});

  constructor(
    readonly contextSize: number,
    readonly countTokens: (text: string) => Promise<number>,
  ) {
    setMaxListeners(0, this.#closing.signal);
  }

  protected abstract reply(
    request: PromptRequest,
    options: GenerationOptions & { signal: AbortSignal },
    hooks: GenerationHooks,
  ): Promise<Generation>;

  /** A message of a history knows its own count, so only what is new is counted. */
  async measure({ system, messages, tools = [], draft }: PromptRequest): Promise<number> {
    const texts = [system ?? "", draft ?? "", tools.length > 0 ? JSON.stringify(tools) : ""];
    let total = MESSAGE_OVERHEAD * (messages.length + 2);
    for (const { tokens, content } of messages) total += tokens ?? (await this.countTokens(content));
    for (const text of texts) if (text !== "") total += await this.countTokens(text);
    return total;
  }

  async generate(request: PromptRequest, options: GenerationOptions, hooks: GenerationHooks): Promise<Generation> {
    if (this.#closing.signal.aborted) throw disposed();
    const { controller, release } = following(options.signal, this.#closing.signal);
    const turn = this.reply(request, { ...options, signal: controller.signal }, hooks);
    this.#turns.add(turn);
    const generation = await turn.finally(() => {
      this.#turns.delete(turn);
      release();
    });
    if (this.#closing.signal.aborted) throw disposed();
    return generation;
  }

  /** There is nothing to evaluate ahead. */
  async prepare(): Promise<void> {}

  whenIdle(task: () => Promise<void>, signal: AbortSignal): void {
    this.#idleQueue.add(task, signal);
  }

  async idle(): Promise<void> {
    while (this.#turns.size > 0 || this.#idleQueue.running) {
      await keepAlive(Promise.allSettled([...this.#turns, this.#idleQueue.drained()]));
    }
  }

  async dispose(): Promise<void> {
    this.#idleQueue.clear();
    this.#closing.abort();
    await Promise.allSettled(this.#turns);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }
}
