import type { Emit, Generation, StopReason, TokenLogprob } from "../core/generation";
import type { GenerationSettings } from "../core/generation-options";
import { withoutOpeningFence } from "../core/json";
import type { ReplyFormat } from "../llama/chat-template";
import type { TokenText } from "../llama/token-text";
import { logprobOf } from "./logprobs";
import { type Delta, ReplyParser } from "./reply-parser";
import { StopStrings } from "./stop-strings";

/** Turns sampled tokens into a streamed reply, and decides when it ends. */
export class ReplyWriter {
  /** The prefix's tokens, then the sampled ones. */
  readonly tokens: number[];
  generatedTokens = 0;
  #stopReason: StopReason | undefined;
  readonly #written = { text: "", reasoning: "" };
  readonly #logprobs: TokenLogprob[] = [];
  #sentLogprobs = 0;
  #firstTokenAt: number | undefined;
  #lastTokenAt = 0;
  /** The prefix is the caller's own, so stop strings do not apply to it. */
  #exempt: number;
  readonly #read: (token: number) => string;
  readonly #parser: ReplyParser | undefined;
  readonly #formatStops: StopStrings;
  readonly #stops: StopStrings;

  constructor(
    private readonly tokenText: TokenText,
    private readonly format: ReplyFormat,
    /** `isContinued`: the prefix is a message of the history, and no part of the reply. */
    private readonly options: GenerationSettings & { isContinued?: boolean },
    prefix: Int32Array,
    private readonly onEvent: Emit = () => {},
  ) {
    this.tokens = [...prefix];
    this.#exempt = options.prefix.length;
    this.#read = tokenText.reader();
    // A grammar of the caller's describes the whole reply, whatever the template expects.
    this.#parser = !options.grammar && ReplyParser.isNeededFor(format) ? new ReplyParser(format) : undefined;
    this.#formatStops = new StopStrings(format.stops);
    this.#stops = new StopStrings(options.stop);
  }

  /** Returns whether the reply goes on. */
  push(token: number, logits: () => Float32Array): boolean {
    const { tokenizer } = this.tokenText;
    this.#lastTokenAt = performance.now();
    if (this.#firstTokenAt === undefined) this.#writePrefix();
    this.#firstTokenAt ??= this.#lastTokenAt;
    if (tokenizer.endsGeneration(token)) {
      this.#stopReason = "end";
      return false;
    }
    this.tokens.push(token);
    this.generatedTokens++;
    if (this.options.logprobs !== undefined)
      this.#logprobs.push(logprobOf(token, logits(), this.options.logprobs, tokenizer));
    const piece = this.#read(token);
    // Any control token may be part of a call's syntax.
    const isShown =
      !tokenizer.isControl(token) ||
      (this.#parser && (this.format.structured || this.format.preserved.includes(piece)));
    if (isShown) this.#write(this.#formatStops.push(piece));
    if (this.#formatStops.stopped) this.#stopReason = "end";
    else if (this.generatedTokens === this.options.maxTokens) this.#stopReason = "maxTokens";
    return this.#stopReason === undefined && !this.#stops.stopped;
  }

  /** A character whose last bytes never came is left out. */
  finish(otherwise: StopReason): Omit<Generation, "usage"> {
    this.#write(this.#formatStops.flush());
    const { toolCalls = [], ...rest } = this.#parser?.finish(this.#stopReason === "end") ?? { text: "", reasoning: "" };
    this.#route(rest);
    this.#emit("text", this.#stops.flush());
    const calls = this.#stops.stopped ? [] : toolCalls;
    for (const call of calls) this.onEvent({ type: "toolCall", call });
    const { text, reasoning } = this.#written;
    return {
      text,
      ...(reasoning && { reasoning }),
      ...(calls.length > 0 && { toolCalls: calls }),
      ...(this.options.logprobs !== undefined && { logprobs: this.#logprobs }),
      stopReason: this.#stops.stopped ? "stopString" : calls.length > 0 ? "toolCalls" : (this.#stopReason ?? otherwise),
      ...(this.#stops.stopped && { stopString: this.#stops.found }),
      tokenIds: this.options.isContinued ? this.tokens.slice(this.tokens.length - this.generatedTokens) : this.tokens,
      ...(this.#firstTokenAt !== undefined && { firstTokenAt: this.#firstTokenAt, lastTokenAt: this.#lastTokenAt }),
    };
  }

  #writePrefix(): void {
    const { prefix, isContinued } = this.options;
    const delta = this.#parser ? this.#parser.push(prefix) : { text: prefix, reasoning: "" };
    if (!delta) return;
    if (isContinued) {
      // A parser may trim the message, hold it back, or take the end of the header for a part of it.
      const text = withoutOpeningFence(prefix).trimStart();
      const start = Math.max(0, delta.text.indexOf(text.trimEnd()));
      this.#exempt = Math.max(delta.text.length, start + text.length);
    }
    this.#route(delta);
  }

  #write(raw: string): void {
    const delta = this.#parser ? this.#parser.push(raw) : { text: raw, reasoning: "" };
    if (delta) this.#route(delta);
  }

  #route({ text, reasoning, calls = [] }: Delta): void {
    if (this.#stops.stopped) return;
    const exempt = Math.max(0, this.#exempt - reasoning.length);
    this.#exempt = Math.max(0, exempt - text.length);
    this.#emit("reasoning", reasoning);
    const given = this.options.isContinued ? "" : text.slice(0, exempt);
    this.#emit("text", given + this.#stops.push(text.slice(exempt)));
    for (const call of this.#stops.stopped ? [] : calls) this.onEvent({ type: "toolCallDelta", call });
  }

  #emit(type: "text" | "reasoning", text: string): void {
    if (text === "") return;
    this.#written[type] += text;
    const logprobs = this.#logprobs.slice(this.#sentLogprobs);
    this.#sentLogprobs += logprobs.length;
    this.onEvent({ type, text, ...(this.options.logprobs !== undefined && { logprobs }) });
  }
}
