/** The saved cells of the tokens from `start` on. It never spans the end of a prompt's head. */
export type Segment = { readonly start: number; readonly tokens: Int32Array; readonly data: Uint8Array };

/** The layers that cannot rewind, as they stood with `length` tokens evaluated. */
export type Checkpoint = { readonly length: number; readonly data: Uint8Array };

/** Everything but the tokens that decides what KV state means. llama.cpp checks almost none of it. */
export type Fingerprint = { weights: string; adapters: string; stateFormat: string; kvType: string };

export type SavedKv = { fingerprint: Fingerprint; segments: readonly Segment[]; checkpoints: readonly Checkpoint[] };
