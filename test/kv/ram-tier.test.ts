import { expect, test } from "vitest";
import { RamTier, reachOf } from "../../src/kv/ram-tier";

const prompt = { tokens: Int32Array.of(1, 2, 3, 4, 5, 6), media: [], headLength: 0, scope: "" };
const data = new Uint8Array(8);

test("dropping a segment takes those after it, and frees its place", () => {
  const tree = new RamTier(1e6);
  for (const end of [2, 4, 6]) tree.addSegment(prompt, end, data);
  const { bytes } = tree;
  tree.drop(tree.find(prompt, 6).segments[1]);
  expect([tree.find(prompt, 6).length, tree.bytes]).toEqual([2, bytes / 3]);
  tree.addSegment(prompt, 4, data);
  expect(tree.find(prompt, 6).length).toBe(4);
});

test("a segment without data is a gap, unless live cells cover it", () => {
  const tree = new RamTier(1e6);
  tree.addSegment(prompt, 1, data);
  tree.addSegment(prompt, 4);
  tree.addSegment(prompt, 6, data);
  const reaches = () => [0, 2, 3, 4].map((live) => reachOf(tree.find(prompt, 6), live));
  expect(reaches()).toEqual([1, 2, 3, 6]);
  tree.fill(tree.find(prompt, 6).segments[1], 3, data);
  expect(reaches()).toEqual([3, 3, 3, 6]);
});
