/** The saved cells of the tokens from `start` on. It never spans the end of a prompt's head. */
export interface Segment {
  readonly start: number;
  readonly tokens: Int32Array;
  readonly state: Uint8Array;
}

/** The layers that cannot rewind, as they stood with `position` tokens evaluated. */
export interface Checkpoint {
  readonly position: number;
  readonly state: Uint8Array;
}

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
