import { createHash, type Hash } from "node:crypto";
import { digest } from "../../core/digest";
import type { Home } from "../../core/engine";
import type { Scoped } from "../../prompt/prompt";
import type { BlobInfo } from "./blob-store";

interface BlobName {
  key: string;
  /** A checkpoint has `start` and `end` both at its length. */
  start: number;
  end: number;
  /** Whether the prompt has the blob's tokens, and all before them: through its first, and through its last. */
  enters: boolean;
  fits: boolean;
}

const NAME = /^\w{32}\/(\w{16})-(\d+)-(\d+)-(\w{16})-(\w{16})$/;
const HASH_STRIDE = 256;

/** One folder holds all of a conversation's private blobs, for every model. */
export function folderOf({ owner, cacheKey }: Home): string {
  return digest(JSON.stringify([owner ?? null, cacheKey]));
}

export function noteKey(folder: string, model: string, name: string): string {
  return `${folder}/${model}-0-0-note-${name}`;
}

/**
 * Names the blobs of one prompt by content: `model-start-end-entry-whole`. `entry` hashes the prompt
 * through the blob's first token, and `whole` through its last, so a listing shows which blobs fit.
 */
export class BlobNames {
  readonly headFolder: string;
  /** The hash of the prompt before each stride, so that no name costs more than one stride. */
  readonly #strides = new Map<number, Hash>();

  constructor(
    private readonly model: string,
    private readonly prompt: Scoped,
    readonly ownFolder: string,
  ) {
    this.headFolder = digest(model, prompt.tokens.subarray(0, prompt.headLength));
    for (let at = 0, hash = createHash("sha256"); at <= prompt.tokens.length; at += HASH_STRIDE) {
      this.#strides.set(at, hash.copy());
      hash.update(prompt.tokens.subarray(at, at + HASH_STRIDE));
    }
  }

  keyOf(start: number, end: number): string {
    const folder = end <= this.prompt.headLength ? this.headFolder : this.ownFolder;
    return `${folder}/${this.model}-${start}-${end}-${this.#hashUpTo(Math.min(start + 1, end))}-${this.#hashUpTo(end)}`;
  }

  /** Undefined for a note, or another model's blob. */
  parse(key: string): BlobName | undefined {
    const [, model, from, to, entry, whole] = NAME.exec(key) ?? [];
    if (model !== this.model) return undefined;
    const [start, end] = [Number(from), Number(to)];
    const enters = entry === this.#hashUpTo(Math.min(start + 1, end));
    return { key, start, end, enters, fits: enters && whole === this.#hashUpTo(end) };
  }

  /** The keys of the segments that continue the prompt from `held` on, in order, and of its last checkpoint. */
  choose(listed: readonly BlobInfo[], held: number): string[] {
    const found = listed.flatMap(({ key }) => this.parse(key) ?? []).filter(({ enters }) => enters);
    found.sort((a, b) => Number(b.fits) - Number(a.fits) || b.end - a.end);
    const segments = found.filter(({ start, end }) => start < end);
    const keys: string[] = [];
    for (let reach = held; ; ) {
      const best = segments.find(({ key, start, end }) => start <= reach && reach < end && !keys.includes(key));
      if (best === undefined) break;
      keys.push(best.key);
      // One that parts from the prompt on the way is still good up to there, where another may start.
      reach = best.fits ? best.end : Math.min(...segments.map(({ start }) => start).filter((start) => start > reach));
    }
    const checkpoint = found.find(({ start, end }) => start === end);
    return checkpoint ? [...keys, checkpoint.key] : keys;
  }

  /** Undefined past the prompt's end. */
  #hashUpTo(length: number): string | undefined {
    const { tokens } = this.prompt;
    const at = length - (length % HASH_STRIDE);
    const before = length <= tokens.length ? this.#strides.get(at) : undefined;
    return before?.copy().update(tokens.subarray(at, length)).digest("hex").slice(0, 16);
  }
}
