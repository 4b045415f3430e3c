import { expect, test } from "vitest";
import { RamTier } from "../../src/kv/ram-tier";

const prompt = { tokens: Int32Array.of(1, 2, 3, 4, 5, 6), media: [], headLength: 0, scope: "" };
const segment = (start, ...tokens) => ({ start, tokens: Int32Array.from(tokens), data: new Uint8Array(8) });

test("a segment that parted from the prompt earlier is not joined where its tokens agree again", () => {
  const tree = new RamTier(1e6);
  tree.addSegment(prompt, segment(0, 1, 2, 3));
  tree.addSegment(prompt, segment(0, 1, 9, 3, 4, 5, 6));
  expect(tree.find(prompt, 6).length).toBe(3);
});

test("dropping a segment takes those after it, and frees its place", () => {
  const tree = new RamTier(1e6);
  for (const part of [segment(0, 1, 2), segment(2, 3, 4), segment(4, 5, 6)]) tree.addSegment(prompt, part);
  const { bytes } = tree;
  tree.drop(tree.find(prompt, 6).segments[1]);
  expect([tree.find(prompt, 6).length, tree.bytes]).toEqual([2, bytes / 3]);
  tree.addSegment(prompt, segment(2, 3, 4));
  expect(tree.find(prompt, 6).length).toBe(4);
});
