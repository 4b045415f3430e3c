import { createHash, type Hash } from "node:crypto";
import { holderOf } from "../../core/claims";
import { digest } from "../../core/digest";
import type { Home } from "../../core/engine";
import { isWholeHistory } from "../../core/engine";
import { breathe } from "../../core/lifetime";
import type { Scoped } from "../../prompt/prompt";
import type { BlobInfo, BlobStore } from "./blob-store";

export interface BlobName extends BlobInfo {
  /** A checkpoint has `start` and `end` both at its length. */
  start: number;
  end: number;
  /** Whether the prompt has the blob's tokens, and all before them: through its first, and through its last. */
  enters: boolean;
  fits: boolean;
}

const NAME = /^\w{32}\/(\w{16})-(\d+)-(\d+)-(\w{16})-(\w{16})(?:-t\w{16})?$/;
const DELETE_BATCH = 64;
const HASH_STRIDE = 256;

/** One folder holds all of a conversation's private blobs, for every model. */
export function folderOf({ owner, cacheKey }: Home): string {
  return holderOf(owner, cacheKey ?? "");
}

/** The blobs of a folder that one conversation wrote: those with `tag` in their names, which may be all. */
export type Portion = { readonly folder: string; readonly tag: string };

/** Where chats share a folder, one that can be erased by itself tags its blobs. */
export function portionOf(home: Home): Portion {
  const [holder] = home.claim?.holders ?? [];
  const needsTag = isWholeHistory(home) && holder !== undefined && holder !== holderOf(home.owner);
  return { folder: folderOf(home), tag: needsTag ? `-t${holder.slice(0, 16)}` : "" };
}

export function isNote({ key }: BlobInfo): boolean {
  return key.includes("-note-");
}

/** Whether a blob is kvchat's, half-written ones included; nothing else in a store is ever deleted. */
export function isOwn({ key }: { key: string }): boolean {
  return /^[0-9a-f]{32}\/[0-9a-f]{16}-\d+-\d+-/.test(key);
}

export async function deleteBlobs(
  store: BlobStore,
  blobs: readonly { key: string }[],
  signal: AbortSignal,
): Promise<void> {
  const keys = blobs.filter(isOwn).map(({ key }) => key);
  for (let first = 0; first < keys.length; first += DELETE_BATCH)
    await store.delete(keys.slice(first, first + DELETE_BATCH), signal);
}

export function noteKey(folder: string, model: string, name: string): string {
  return `${folder}/${model}-0-0-note-${name}`;
}

/**
 * Names the blobs of one prompt by content: `model-start-end-entry-whole`. `entry` hashes the prompt
 * through the blob's first token, and `whole` through its last, so a listing shows which blobs fit. Past the
 * shared head, both hash the scope too.
 */
export class BlobNames {
  readonly headFolder: string;
  readonly ownFolder: string;
  /** The tokens up to here are named alike for everyone. */
  readonly #sharedLength: number;
  /** The hash of the prompt before each stride, so that no name costs more than one stride. */
  readonly #strides = new Map<number, Hash>();

  constructor(
    private readonly model: string,
    private readonly prompt: Scoped,
    private readonly home: Home,
  ) {
    this.ownFolder = folderOf(home);
    this.#sharedLength = home.isSealed ? 0 : prompt.headLength;
    this.headFolder =
      this.#sharedLength > 0 ? digest(model, prompt.tokens.subarray(0, prompt.headLength)) : this.ownFolder;
    for (let at = 0, hash = createHash("sha256"); at <= prompt.tokens.length; at += HASH_STRIDE) {
      this.#strides.set(at, hash.copy());
      hash.update(prompt.tokens.subarray(at, at + HASH_STRIDE));
    }
  }

  keyOf(start: number, end: number): string {
    const folder = end <= this.#sharedLength ? this.headFolder : this.ownFolder;
    return `${folder}/${this.model}-${start}-${end}-${this.#hashUpTo(Math.min(start + 1, end))}-${this.#hashUpTo(end)}`;
  }

  /** Undefined for a note, or another model's blob. */
  parse(blob: BlobInfo): BlobName | undefined {
    const [, model, from, to, entry, whole] = NAME.exec(blob.key) ?? [];
    if (model !== this.model) return undefined;
    const [start, end] = [Number(from), Number(to)];
    const enters = entry === this.#hashUpTo(Math.min(start + 1, end));
    return { ...blob, start, end, enters, fits: enters && whole === this.#hashUpTo(end) };
  }

  /** The blobs that have any of the prompt's tokens. Those that have no others come first, and then the longest. */
  async entering(listed: readonly BlobInfo[]): Promise<BlobName[]> {
    const found: BlobName[] = [];
    for (const blob of listed) {
      const name = this.parse(blob);
      if (name?.enters) found.push(name);
      await breathe();
    }
    return found.sort((a, b) => Number(b.fits) - Number(a.fits) || b.end - a.end);
  }

  /** Undefined past the prompt's end. */
  #hashUpTo(length: number): string | undefined {
    const { tokens } = this.prompt;
    const at = length - (length % HASH_STRIDE);
    const before = length <= tokens.length ? this.#strides.get(at) : undefined;
    const scope = length > this.#sharedLength ? (this.home.scope ?? "") : "";
    return before?.copy().update(tokens.subarray(at, length)).update(scope).digest("hex").slice(0, 16);
  }
}

/** Of the blobs from `entering`: the segments that continue the prompt from `held` on, in order, and its last checkpoint. */
export function chooseBlobs(found: readonly BlobName[], held: number): BlobName[] {
  const segments = found.filter(({ start, end }) => start < end);
  const chosen = new Set<BlobName>();
  for (let reach = held; ; ) {
    const best = segments.find((each) => each.start <= reach && reach < each.end && !chosen.has(each));
    if (best === undefined) break;
    chosen.add(best);
    // One that parts from the prompt on the way is still good up to there, where another may start.
    reach = best.fits ? best.end : Math.min(...segments.map(({ start }) => start).filter((start) => start > reach));
  }
  const checkpoint = found.find(({ start, end }) => start === end);
  return checkpoint ? [...chosen, checkpoint] : [...chosen];
}
