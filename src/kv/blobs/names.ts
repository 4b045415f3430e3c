import { createHash, type Hash } from "node:crypto";
import { digest } from "../../core/digest";
import type { Scoped } from "../../prompt/prompt";

export interface BlobName {
  key: string;
  /** A checkpoint has `start` and `end` both at its position. */
  start: number;
  end: number;
}

const NAME = /^\w{32}\/(\w{16})-(\d+)-(\d+)-(\w{16})-\w{16}$/;
const HASH_STRIDE = 256;

/** Whether a key is kvchat's, half-written ones included; nothing else in a store is ever deleted. */
export function isOwnKey(key: string): boolean {
  return /^[0-9a-f]{32}\/[0-9a-f]{16}-\d+-\d+-/.test(key);
}

/** One folder holds all of a conversation's private blobs, for every model. */
export function privateFolder(owner: string | undefined, cacheKey: string): string {
  return digest(JSON.stringify([owner ?? null, cacheKey]));
}

/**
 * Names the blobs of one prompt by content: `model-start-end-entry-whole`. `entry` hashes the prompt
 * through the blob's first token, and `whole` through its last, so a listing shows which blobs fit.
 */
export class BlobNames {
  readonly headFolder: string;
  /** The hash of each whole stride so far, so that no name costs more than one stride. */
  readonly #strides: Hash[] = [createHash("sha256")];

  constructor(
    private readonly model: string,
    private readonly prompt: Scoped,
    readonly ownFolder: string,
  ) {
    this.headFolder = digest(model, prompt.tokens.subarray(0, prompt.headLength));
  }

  keyOf(start: number, end: number): string {
    const folder = end <= this.prompt.headLength ? this.headFolder : this.ownFolder;
    return `${folder}/${this.model}-${start}-${end}-${this.#entry(start, end)}-${this.#hashUpTo(end)}`;
  }

  /** Undefined for another model's blob. */
  parse(key: string): (BlobName & { enters: boolean; fits: boolean }) | undefined {
    const [, model, from, to, entry] = NAME.exec(key) ?? [];
    if (model !== this.model) return undefined;
    const [start, end] = [Number(from), Number(to)];
    const { length } = this.prompt.tokens;
    const enters = Math.min(start + 1, end) <= length && entry === this.#entry(start, end);
    return { key, start, end, enters, fits: enters && end <= length && key === this.keyOf(start, end) };
  }

  #entry(start: number, end: number): string {
    return this.#hashUpTo(Math.min(start + 1, end));
  }

  #hashUpTo(position: number): string {
    const extended = (stride: number, end: number): Hash =>
      this.#strides[stride]!.copy().update(this.prompt.tokens.subarray(stride * HASH_STRIDE, end));
    const whole = Math.floor(position / HASH_STRIDE);
    for (let n = this.#strides.length; n <= whole; n++) this.#strides.push(extended(n - 1, n * HASH_STRIDE));
    return extended(whole, position).digest("hex").slice(0, 16);
  }
}
