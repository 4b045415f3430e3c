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
