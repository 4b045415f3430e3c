import { expectArray, expectInteger, expectObject, expectString } from "../core/expect";
import { parseJson } from "../core/json";
import type { Fingerprint, SavedState } from "../core/saved-kv";
import { frameSections, type SectionReader } from "./sections";

/** The section that describes the ones after it: a state for each segment, then for each checkpoint. */
interface StateIndex {
  fingerprint: Fingerprint;
  segments: readonly { start: number; tokens: readonly number[] }[];
  checkpoints: readonly number[];
}

export function frameState({ fingerprint, segments, checkpoints }: SavedState): Promise<Uint8Array[]> {
  const index: StateIndex = {
    fingerprint,
    segments: segments.map(({ start, tokens }) => ({ start, tokens: [...tokens] })),
    checkpoints: checkpoints.map(({ position }) => position),
  };
  return frameSections([
    Buffer.from(JSON.stringify(index)),
    ...[...segments, ...checkpoints].map(({ state }) => state),
  ]);
}

async function readStateIndex(reader: SectionReader): Promise<StateIndex> {
  const text = new TextDecoder().decode(await reader.next("The KV index"));
  const index = expectObject(parseJson<StateIndex>(text, "The KV index"), "the KV index");
  for (const value of Object.values(expectObject(index.fingerprint, "the fingerprint")))
    expectString(value, "the fingerprint");
  for (const position of expectArray(index.checkpoints, "checkpoints")) expectInteger(position, "a checkpoint", 1);
  for (const segment of expectArray(index.segments, "segments")) {
    expectInteger(segment?.start, "a segment's start", 0);
    for (const token of expectArray(segment.tokens, "a segment's tokens")) expectInteger(token, "a token", 0);
  }
  return index;
}

export async function readState(reader: SectionReader): Promise<SavedState> {
  const { fingerprint, segments, checkpoints } = await readStateIndex(reader);
  const states = await reader.nextAll(segments.length + checkpoints.length, "The KV state");
  return {
    fingerprint,
    segments: segments.map(({ start, tokens }, index) => ({
      start,
      tokens: Int32Array.from(tokens),
      state: states[index]!,
    })),
    checkpoints: checkpoints.map((position, index) => ({ position, state: states[segments.length + index]! })),
  };
}
