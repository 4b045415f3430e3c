/** The saved cells of the tokens from `start` on. It never spans the end of a prompt's head. */
export type Segment = { readonly start: number; readonly tokens: Int32Array; readonly data: Uint8Array };

/** The layers that cannot rewind, as they stood with `length` tokens evaluated. */
export type Checkpoint = { readonly length: number; readonly data: Uint8Array };

/** Everything but the tokens that decides what KV state means. llama.cpp checks almost none of it. */
export type Fingerprint = { weights: string; adapters: string; stateFormat: string; kvType: string };

/** Gives room for that many bytes, which may hold anything. */
export type Allocate = (bytes: number) => Uint8Array;

/** Something of about `bytes` that is still in a file or in live cells. `read` may put it in room from `allocate`. */
export type Piece<T> = { readonly bytes: number; read(allocate: Allocate): Promise<T> };

/** A segment or checkpoint whose data is yet to be read. */
export type Unread<Part> = Omit<Part, "data"> & Piece<Uint8Array>;

/** KV state can be gigabytes, so it moves a piece at a time. */
export type SavedKv = {
  fingerprint: Fingerprint;
  segments: readonly Unread<Segment>[];
  checkpoints: readonly Unread<Checkpoint>[];
};
