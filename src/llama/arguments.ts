import { markAsUntransferable } from "node:worker_threads";
import { invalid } from "../core/checks";

export function handleOf<H>(owner: { handle: H }, name: string): H {
  const found = owner?.handle;
  if (found === undefined) throw invalid(`a ${name}`, name.toLowerCase(), owner);
  return found;
}

export function expectTokens(tokens: Int32Array): Int32Array {
  if (tokens instanceof Int32Array) return tokens;
  throw invalid("an Int32Array", "tokens", tokens);
}

/** For bytes that another thread will read, which must neither shrink nor move. */
export function expectFixedBytes(bytes: Uint8Array, name: string): Uint8Array {
  if (!(bytes instanceof Uint8Array) || (bytes.buffer as ArrayBuffer).resizable)
    throw invalid("a Uint8Array of fixed size", name, bytes);
  markAsUntransferable(bytes.buffer);
  return bytes;
}
