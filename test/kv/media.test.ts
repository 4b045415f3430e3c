import fc from "fast-check";
import { expect, test } from "vitest";
import { memoryOf } from "../../src/kv/memory";
import { PrefixCache } from "../../src/kv/prefix-cache";
import { cellsOf, joinSpans, positionAt, textSpan } from "../../src/prompt/spans";

/** Stands in for llama.cpp, which cannot yet be given media here. A sequence is a list of [position, content]. */
function cellPool(sequences) {
  const held = Array.from({ length: sequences }, () => []);
  const within =
    (from = 0, to = Infinity) =>
    ([position]) =>
      position >= from && position < to;
  return {
    held,
    info: { sequences },
    copy: (source, target, from, to) => held[target].push(...held[source].filter(within(from, to))),
    remove: (id, from, to) =>
      held.splice(
        id,
        1,
        held[id].filter((cell) => !within(from, to)(cell)),
      ),
    saveLayers: async (id) => Buffer.from(JSON.stringify(held[id])),
    expect() {},
    restore: async (id, data) => held.splice(id, 1, JSON.parse(data)),
  };
}

// The keys of two images begin alike, and an image has more cells than positions, as under M-RoPE.
const image = (n) => ({ key: Int32Array.of(-7, -10 - n, -3), cells: 12, positions: 4 });
const span = fc.oneof(
  fc.nat(1).map(image),
  fc.tuple(fc.nat(1), fc.constantFrom(1, 300)).map(([token, length]) => textSpan(new Int32Array(length).fill(token))),
);

function evaluate(spans) {
  let position = 0;
  return spans.flatMap(({ key, cells, positions }) => {
    const first = position;
    position += positions;
    return Array.from({ length: cells }, (_, cell) => [
      first + (cell % positions),
      key[0] < 0 ? key.join() : key[cell],
    ]);
  });
}

test("lengths, cells and positions are three numbers", () => {
  const spans = joinSpans([textSpan(Int32Array.of(1, 2)), image(0), textSpan(Int32Array.of(3))]);
  expect([spans.tokens.length, cellsOf(spans), positionAt(spans, 6), positionAt(spans, 2)]).toEqual([6, 15, 7, 2]);
});

test("media is reused whole, from live cells or the RAM tier, and never for other media", async () => {
  const tiers = new Set();
  const walk = async (prompts) => {
    const pool = cellPool(4);
    const cache = new PrefixCache(pool, memoryOf({ memory: "dense" }, pool, 512), 1e9);
    const seen = [];
    for (const spans of prompts) {
      const prompt = { ...joinSpans(spans), headLength: 0, scope: "", boundaries: [] };
      const cells = evaluate(spans);
      const { sequence, tier } = await cache.borrow(prompt, prompt.tokens.length);
      const agreed = seen.map((other) => [...cells, []].findIndex((cell, i) => `${cell}` !== `${other[i] ?? "end"}`));
      expect(pool.held[sequence.id]).toEqual(cells.slice(0, Math.max(0, ...agreed)));
      expect(cellsOf(prompt, sequence.length)).toBe(pool.held[sequence.id].length);
      pool.held[sequence.id] = cells;
      sequence.length = sequence.settled = prompt.tokens.length;
      cache.giveBack(sequence);
      seen.push(cells);
      tiers.add(tier);
    }
    expect(pool.held.slice(2)).toEqual([[], []]);
  };
  const prompts = fc.array(fc.array(span, { minLength: 1, maxLength: 4 }), { minLength: 12, maxLength: 12 });
  await fc.assert(fc.asyncProperty(prompts, walk), { seed: 1, numRuns: 40 });
  expect(tiers).toEqual(new Set(["none", "live", "memory"]));
});
