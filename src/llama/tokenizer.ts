import { type ModelHandle, TokenFlag } from "../../binding/addon";
import { addon } from "../../binding/load";
import { expectBoolean, expectInteger, is, isText, type Options, optional, readOptions } from "../core/checks";
import { expectTokens, handleOf } from "./arguments";
import type { Model } from "./model";
import { splitForTokenizer } from "./text-pieces";

const encodeOptions = {
  /** Reads spellings such as `<|im_end|>` as control tokens. Never set it for users' text. */
  parseSpecial: optional(is.boolean),
  /** Adds the start and end tokens that the vocabulary asks for. */
  addSpecial: optional(is.boolean),
  /** The text follows other text, so SentencePiece must not put a space before it. */
  continues: optional(is.boolean),
};
export interface EncodeOptions extends Options<typeof encodeOptions> {}

/** Below this, tokenizing takes less time than handing the text to another thread and back. */
export const QUICK_CHARACTERS = 1024;
/** Cutting a text short may change this many of its last tokens. */
const SETTLING_TOKENS = 32;
/** Takes SentencePiece's leading space in place of the text, and merges with nothing. */
const SPACE_CATCHER = "\u0001";

/** A model's vocabulary. */
export class Tokenizer {
  readonly size: number;
  /** The start and end token ids, or -1. */
  readonly bos: number;
  readonly eos: number;
  readonly addsBos: boolean;
  readonly #model: ModelHandle;
  readonly #flags: Uint8Array;
  /**
   * The tokens that go before a text, between the two texts of a pair, and after the last.
   * @internal
   */
  readonly frame: { readonly opening: number[]; readonly between: number[]; readonly closing: number[] };
  #catcherLength: number | undefined;

  constructor(model: Model) {
    this.#model = handleOf(model, "Model");
    const { size, bos, eos, separator, addsBos, addsEos, addsSeparator, wordPiece } = addon().tokenizerDescribe(
      this.#model,
    );
    this.size = size;
    this.bos = bos;
    this.eos = eos;
    this.addsBos = addsBos && bos >= 0;
    const opening = (addsBos || wordPiece) && bos >= 0 ? [bos] : [];
    const closing = (wordPiece ? [separator] : addsEos ? [eos] : []).filter((token) => token >= 0);
    const between = addsSeparator && !wordPiece && separator >= 0 ? [...closing, separator] : closing;
    this.frame = { opening, between, closing };
    this.#flags = new Uint8Array(size);
    addon().tokenizerClassify(this.#model, this.#flags);
  }

  /** Holds the event loop; use `encodeAsync` for more than a few thousand characters. */
  encode(text: string, options: EncodeOptions = {}): Int32Array {
    const parts = this.#pieces(text, options).map(({ input, skip }) => {
      const out = bufferFor(input);
      return out.subarray(skip, addon().tokenizerEncode(this.#model, input, options.parseSpecial ?? false, out));
    });
    return this.#join(parts, options);
  }

  async encodeAsync(text: string, options: EncodeOptions = {}): Promise<Int32Array> {
    const parts: Int32Array[] = [];
    for (const { input, skip } of this.#pieces(text, options)) {
      const out = bufferFor(input);
      const length = await addon().tokenizerEncodeAsync(this.#model, input, options.parseSpecial ?? false, out);
      parts.push(out.subarray(skip, length));
    }
    return this.#join(parts, options);
  }

  /**
   * At least the first `count` tokens, or all if there are fewer, at a cost that does not grow with the rest of the text.
   * @internal
   */
  async encodeUpTo(text: string, count: number, options: EncodeOptions = {}): Promise<Int32Array> {
    if (isText(text, "text").length <= QUICK_CHARACTERS) return this.encode(text, options);
    for (let length = 8 * (expectInteger(count, "count", 0) + SETTLING_TOKENS); ; length *= 4) {
      const tokens = await this.encodeAsync(text.slice(0, length), options);
      if (length >= text.length || tokens.length >= count + SETTLING_TOKENS) return tokens;
    }
  }

  /** The tokens' bytes, which need not be whole characters. Control tokens are left out unless asked for. */
  bytes(tokens: Int32Array, showControl: boolean = false): Uint8Array {
    let length = -8 * expectTokens(tokens).length;
    for (;;) {
      const out = new Uint8Array(-length);
      length = addon().tokenizerPieces(this.#model, tokens, expectBoolean(showControl, "showControl"), out);
      if (length >= 0) return out.subarray(0, length);
    }
  }

  decode(tokens: Int32Array, showControl: boolean = false): string {
    return new TextDecoder("utf-8", { ignoreBOM: true }).decode(this.bytes(tokens, showControl));
  }

  isControl(token: number): boolean {
    return this.#has(token, TokenFlag.control);
  }

  /** Added to the vocabulary as one unit, like `<think>`, but printed as text. */
  isUserDefined(token: number): boolean {
    return this.#has(token, TokenFlag.userDefined);
  }

  endsGeneration(token: number): boolean {
    return this.#has(token, TokenFlag.endsGeneration);
  }

  #has(token: number, flag: TokenFlag): boolean {
    return (this.#flags[expectInteger(token, "token", 0, this.size - 1)]! & flag) !== 0;
  }

  #pieces(text: string, options: EncodeOptions): { input: string; skip: number }[] {
    const { continues } = readOptions(encodeOptions, options, "the encode options");
    return splitForTokenizer(isText(text, "text")).map((piece, index) => {
      const skip = index > 0 || continues ? this.#spaceCatcherLength() : 0;
      return { input: skip > 0 ? SPACE_CATCHER + piece : piece, skip };
    });
  }

  #spaceCatcherLength(): number {
    this.#catcherLength ??= this.decode(this.encode("a")) === "a" ? 0 : this.encode(SPACE_CATCHER).length;
    return this.#catcherLength;
  }

  #join(parts: Int32Array[], { addSpecial }: EncodeOptions): Int32Array {
    if (addSpecial) return joinTokens([this.frame.opening, ...parts, this.frame.closing]);
    return parts.length === 1 ? parts[0]! : joinTokens(parts);
  }
}

/** No tokenizer makes more than a token a byte, and SentencePiece spells a space in three bytes. */
function bufferFor(text: string): Int32Array {
  return new Int32Array(3 * text.length + 4);
}

export function joinTokens(parts: readonly ArrayLike<number>[]): Int32Array {
  const joined = new Int32Array(parts.reduce((sum, part) => sum + part.length, 0));
  let offset = 0;
  for (const part of parts) {
    joined.set(part, offset);
    offset += part.length;
  }
  return joined;
}

/** Up to `limit` tokens that followed the last time that the final `matchLength` tokens occurred. */
export function findContinuation(tokens: Int32Array, matchLength: number, limit: number): Int32Array {
  const found = new Int32Array(limit);
  return found.subarray(0, addon().draftFromHistory(tokens, matchLength, found));
}
