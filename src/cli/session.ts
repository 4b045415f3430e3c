import type { Conversation } from "../conversation/conversation";
import type { Reply, ReplyResult } from "../conversation/reply";
import type { GenerationOptions } from "../engine/engine";
import type { LocalEngine } from "../engine/local-engine";
import { note, printable } from "./terminal";

const STOP_NOTES = { maxTokens: "reached --max-tokens", contextFull: "filled the window", aborted: "stopped" };

/** One sitting at the terminal: the current conversation, and the reply that is being printed. */
export class Session {
  ended = false;
  #reply: Reply | undefined;

  constructor(
    readonly engine: LocalEngine,
    public chat: Conversation,
    readonly options: GenerationOptions,
  ) {}

  /** Returns whether there was a reply to stop. */
  interrupt(): boolean {
    this.#reply?.abort();
    return this.#reply !== undefined;
  }

  /** A draft that cannot be evaluated is reported when it is sent. */
  prefill(draft: string): void {
    this.chat.prefill(draft).catch(() => {});
  }

  async show(reply: Reply): Promise<void> {
    this.#reply = reply;
    try {
      for await (const text of reply) process.stdout.write(printable(text));
      process.stdout.write("\n");
      note(describe(await reply));
    } finally {
      this.#reply = undefined;
    }
  }
}

function describe({ usage, timings, window, stopReason }: ReplyResult): string {
  return [
    `${usage.cachedTokens} tokens reused, ${usage.evaluatedTokens} evaluated`,
    timings.firstTokenMs !== undefined && `first token in ${Math.round(timings.firstTokenMs)} ms`,
    `${timings.tokensPerSecond} tokens/s`,
    `window ${window.tokens}/${window.size} (${Math.round((100 * window.tokens) / window.size)}%)`,
    window.left.length > 0 && `${window.left.length} messages left it`,
    window.recalled.length > 0 && `${window.recalled.length} recalled`,
    STOP_NOTES[stopReason as keyof typeof STOP_NOTES],
  ]
    .filter(Boolean)
    .join(" · ");
}
