import { isUtf8 } from "node:buffer";
import type { Tokenizer } from "./tokenizer";

/** Turns tokens into text one at a time, holding back a character until its last byte has come. */
export class TokenText {
  /** Each token met so far: its text, or its bytes if they are not whole characters. */
  readonly #pieces = new Map<number, string | Uint8Array>();

  constructor(readonly tokenizer: Tokenizer) {}

  /** A function from each next token to the text that it completes, control tokens spelt out. */
  reader(): (token: number) => string {
    let decoder: InstanceType<typeof TextDecoder> | undefined;
    return (token) => {
      const piece = this.#piece(token);
      if (typeof piece !== "string") {
        decoder ??= new TextDecoder("utf-8", { ignoreBOM: true });
        return decoder.decode(piece, { stream: true });
      }
      const unfinished = decoder?.decode() ?? "";
      decoder = undefined;
      return unfinished + piece;
    };
  }

  spell(tokens: readonly number[]): string[] {
    return tokens.map(this.reader());
  }

  #piece(token: number): string | Uint8Array {
    let piece = this.#pieces.get(token);
    if (piece === undefined) {
      const bytes = this.tokenizer.bytes(Int32Array.of(token), true);
      piece = isUtf8(bytes) ? Buffer.from(bytes).toString() : bytes;
      this.#pieces.set(token, piece);
    }
    return piece;
  }
}
