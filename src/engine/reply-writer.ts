import { StopStrings } from "../output/stop-strings";
import type { TokenText } from "../output/token-text";
import type { Generation, GenerationOptions, ReplyEvent, StopReason } from "./engine";
import { stopStringsOf } from "./generation-options";

/** Turns sampled tokens into a streamed reply, and decides when it ends. */
export class ReplyWriter {
  /** The prefix's tokens, then the sampled ones. */
  readonly tokens: number[];
  generatedTokens = 0;
  stopReason: StopReason | undefined;
  #text = "";
  #firstTokenAt: number | undefined;
  #lastTokenAt = 0;
  readonly #read: (token: number) => string;
  readonly #stops: StopStrings;

  constructor(
    private readonly tokenText: TokenText,
    private readonly options: GenerationOptions,
    prefix: Int32Array,
    private readonly onEvent: (event: ReplyEvent) => void = () => {},
  ) {
    this.tokens = [...prefix];
    this.#read = tokenText.reader();
    this.#stops = new StopStrings(stopStringsOf(options));
  }

  /** Returns whether the reply goes on. */
  push(token: number): boolean {
    const { tokenizer } = this.tokenText;
    this.#lastTokenAt = performance.now();
    if (this.#firstTokenAt === undefined) this.#emit(this.options.prefix ?? "");
    this.#firstTokenAt ??= this.#lastTokenAt;
    if (tokenizer.endsGeneration(token)) {
      this.stopReason = "end";
      return false;
    }
    this.tokens.push(token);
    this.generatedTokens++;
    if (!tokenizer.isControl(token)) this.#emit(this.#stops.push(this.#read(token)));
    if (this.#stops.stopped) this.stopReason = "stopString";
    else if (this.generatedTokens === this.options.maxTokens) this.stopReason = "maxTokens";
    return this.stopReason === undefined;
  }

  /** A character whose last bytes never came is left out. */
  finish(otherwise: StopReason): Omit<Generation, "usage"> {
    this.#emit(this.#stops.flush());
    const times = this.#firstTokenAt !== undefined && {
      firstTokenAt: this.#firstTokenAt,
      lastTokenAt: this.#lastTokenAt,
    };
    return { text: this.#text, stopReason: this.stopReason ?? otherwise, tokenIds: this.tokens, ...times };
  }

  #emit(text: string): void {
    if (text === "") return;
    this.#text += text;
    this.onEvent({ type: "text", text });
  }
}
