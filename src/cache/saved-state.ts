import type { Checkpoint, Segment } from "./segment-tree";

/** Everything but the tokens that decides what KV state means. llama.cpp checks almost none of it. */
export interface Fingerprint {
  weights: string;
  adapters: string;
  stateFormat: string;
  kvType: string;
}

export interface SavedState {
  fingerprint: Fingerprint;
  segments: readonly Segment[];
  checkpoints: readonly Checkpoint[];
}

const DIFFERENCES: Record<keyof Fingerprint, string> = {
  weights: "another model",
  adapters: "other adapters",
  stateFormat: "another version of llama.cpp",
  kvType: "another KV type",
};

export function describeMismatch(saved: Fingerprint, own: Fingerprint): string | undefined {
  const part = (Object.keys(DIFFERENCES) as (keyof Fingerprint)[]).find((name) => saved[name] !== own[name]);
  return part && `The KV state was made with ${DIFFERENCES[part]}`;
}
