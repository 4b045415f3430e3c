import { randomBytes } from "node:crypto";
import type { Behaviour } from "../conversation/behaviour";
import { Conversation } from "../conversation/conversation";
import { hasCode } from "../core/errors";
import type { GenerationOptions } from "../core/generation-options";
import type { ImagePart } from "../core/images";
import type { Reply, ReplyResult } from "../core/reply";
import type { LocalEngine } from "../engines/local/local-engine";
import type { Store } from "../stores/store";
import { dim, note, printable } from "./terminal";

export interface SessionSettings {
  engine: LocalEngine;
  options: GenerationOptions;
  behaviour: Behaviour;
  /** Where chats are kept, unless they are not to be. */
  store: Store | undefined;
}

const STOP_NOTES = { maxTokens: "reached --max-tokens", contextFull: "filled the window", aborted: "stopped" };

/** One sitting at the terminal: the current conversation, and the reply that is being printed. */
export class Session {
  ended = false;
  /** These go with the next message. */
  attached: ImagePart[] = [];
  #reply: Reply | undefined;

  constructor(
    readonly settings: SessionSettings,
    public chat: Conversation,
    private isStored: boolean,
  ) {}

  switchTo(chat: Conversation): void {
    this.chat = chat;
    this.isStored = false;
    this.attached = [];
    this.prefill("");
  }

  /** Returns whether there was a reply to stop. */
  interrupt(): boolean {
    this.#reply?.abort();
    return this.#reply !== undefined;
  }

  /** A draft that cannot be evaluated is reported when it is sent. */
  prefill(draft: string): void {
    this.chat.prefill(this.attached.length > 0 ? "" : draft).catch(() => {});
  }

  async show(ask: (chat: Conversation, options: GenerationOptions) => Reply): Promise<void> {
    const { engine, store, behaviour, options } = this.settings;
    // A chat is stored from its first turn on, so that opening and leaving adds nothing to the list.
    if (store && !this.isStored) {
      const id = randomBytes(4).toString("hex");
      this.chat = await Conversation.create(engine, { store, id, from: this.chat, ...behaviour });
      this.isStored = true;
    }
    this.#reply = ask(this.chat, options);
    try {
      let previous: string | undefined;
      for await (const event of this.#reply.events()) {
        if (previous === "reasoning" && event.type !== previous) process.stderr.write("\n");
        if (event.type === "reasoning") process.stderr.write(dim(event.text));
        if (event.type === "text") process.stdout.write(printable(event.text));
        previous = event.type;
      }
      process.stdout.write("\n");
      note(describe(await this.#reply));
    } catch (error) {
      if (!hasCode(error, "CONFLICT")) throw error;
      await this.chat.reload();
      note("\nThis chat went on in another window, so that turn was not kept. It is now up to date; send again.");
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
