import { readdirSync, readFileSync, statSync } from "node:fs";
import { join } from "node:path";
import { onTestFinished, vi } from "vitest";
import { PrefixCache } from "../../src/kv/prefix-cache";

/** Everything that can be read from these bytes: themselves, and every list of numbers in them as tokens. */
export function readable(bytes, { tokenizer }) {
  const text = Buffer.from(bytes).toString("latin1");
  const decode = (list) => tokenizer.decode(Int32Array.from(JSON.parse(list)).filter((id) => id < tokenizer.size));
  return [text, ...(text.match(/\[\d{1,6}(,\d{1,6})*\]/g) ?? []).map(decode)].join("\n");
}

export function filesUnder(folder) {
  return readdirSync(folder, { recursive: true })
    .map((name) => join(folder, name))
    .filter((path) => statSync(path, { throwIfNoEntry: false })?.isFile());
}

export function leftOnDisk(folder, engine) {
  return filesUnder(folder)
    .map((path) => readable(readFileSync(path), engine))
    .join("\n");
}

/** Returns a function that decodes all that live cells and the RAM tier still hold of any prompt that was ever run. */
export function watchMemory({ tokenizer }) {
  const spy = vi.spyOn(PrefixCache.prototype, "borrow");
  onTestFinished(() => spy.mockRestore());
  return () =>
    spy.mock.calls
      .flatMap(([prompt], index) => {
        const cache = spy.mock.contexts[index];
        const stored = cache.ram.find(prompt, prompt.tokens.length).segments.map(({ tokens }) => tokens);
        return [prompt.tokens.subarray(0, cache.heldLength(prompt)), ...stored];
      })
      .map((tokens) => tokenizer.decode(tokens))
      .join("\n");
}
