import type { ToolCall } from "./calls";
import { hasCode } from "./errors";
import type { Emit, ReplyEvent, StopReason, TokenLogprob, Usage } from "./generation";
import { defer } from "./lifetime";
import type { Message, Timings } from "./messages";

export interface Outside {
  /** How many of the history's messages the model did not see. */
  omitted: number;
  /** The messages that have left the window since the last reply. The history keeps them. */
  left: readonly Message[];
  /** The messages brought back for this turn alone. */
  recalled: readonly Message[];
}

export interface WindowReport extends Outside {
  /** The tokens that the prompt and reply took, out of `size`. */
  tokens: number;
  size: number;
}

export interface ReplyResult<Value = undefined> {
  /** The text of all steps, as it was streamed. */
  text: string;
  reasoning: string;
  /** With a schema, the validated value; undefined if the reply was cut short, as `stopReason` then says. */
  value: Value | undefined;
  /** The calls that wait for `answer`. */
  toolCalls: ToolCall[];
  logprobs?: TokenLogprob[];
  stopReason: StopReason;
  /** Which of `stop` ended it, if one did and the engine tells. */
  stopString?: string;
  /** The sum of `steps`, which has an entry for each time that the model ran. */
  usage: Usage;
  steps: Usage[];
  timings: Timings;
  window: WindowReport;
  /** The last reply, as the history holds it. */
  message: Message;
}

/**
 * A turn under way. Await it for the result, iterate over it for the text as it comes, or both.
 * Leaving the loop early aborts the turn.
 *
 * @example
 * const reply = chat.send("Hello");
 * for await (const text of reply) process.stdout.write(text);
 * const { usage } = await reply;
 */
export class Reply<Value = undefined, Result = ReplyResult<Value>> implements Promise<Result>, AsyncIterable<string> {
  readonly [Symbol.toStringTag]: string = "Reply";
  readonly #events: ReplyEvent[] = [];
  readonly #controller = new AbortController();
  readonly #result: Promise<Result>;
  #settled = false;
  #change = defer();

  constructor(run: (emit: Emit, signal: AbortSignal) => Promise<Result>) {
    const emit = (event: ReplyEvent): void => {
      this.#events.push(event);
      this.#notify();
    };
    const rethrow = (error: unknown): never => {
      // Whoever aborts a reply need not wait for it, and must not get an unhandled rejection for that.
      if (hasCode(error, "ABORTED")) this.#result.catch(() => {});
      throw error;
    };
    this.#result = run(emit, this.#controller.signal)
      .catch(rethrow)
      .finally(() => {
        this.#settled = true;
        this.#notify();
      });
  }

  /** Ends the reply where it is; it resolves with `stopReason: "aborted"`. */
  abort(): void {
    this.#controller.abort();
  }

  /** Every event from the start, however late it is called. */
  async *events(): AsyncGenerator<ReplyEvent, void> {
    // The error is thrown into the loop, so it is not unhandled.
    this.#result.catch(() => {});
    try {
      for (let index = 0; ; index++) {
        while (index === this.#events.length && !this.#settled) await this.#change.promise;
        const event = this.#events[index];
        if (event === undefined) return;
        yield event;
      }
    } finally {
      if (!this.#settled) this.abort();
      await this.#result;
    }
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<string, void> {
    for await (const event of this.events()) if (event.type === "text") yield event.text;
  }

  // biome-ignore lint/suspicious/noThenProperty: a reply is meant to be awaited.
  then<A = Result, B = never>(
    onResult?: ((result: Result) => A | PromiseLike<A>) | null,
    onError?: ((error: unknown) => B | PromiseLike<B>) | null,
  ): Promise<A | B> {
    return this.#result.then(onResult, onError);
  }

  catch<B = never>(onError?: ((error: unknown) => B | PromiseLike<B>) | null): Promise<Result | B> {
    return this.#result.catch(onError);
  }

  finally(onSettled?: (() => void) | null): Promise<Result> {
    return this.#result.finally(onSettled);
  }

  #notify(): void {
    this.#change.resolve();
    this.#change = defer();
  }
}
