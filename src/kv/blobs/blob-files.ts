import { isVoid } from "../../core/claims";
import { digest } from "../../core/digest";
import type { Home } from "../../core/engine";
import { isWholeHistory } from "../../core/engine";
import type { Fingerprint, SavedKv } from "../../core/saved-kv";
import type { Prompt } from "../../prompt/prompt";
import { frameKv, frameSections, readKv, SectionReader } from "../format";
import type { Holdings } from "../transfer";
import type { BlobInfo, BlobStore } from "./blob-store";
import { Budget } from "./budget";
import { type BlobStats, countFailure } from "./deadlines";
import { isLink, link, unlinkEmpty } from "./links";
import { BlobNames, deleteBlobs, folderOf, noteKey, portionOf, untagged } from "./names";

/** Reads and writes one model's segments, checkpoints and notes as blobs. */
export class BlobFiles {
  readonly #model: string;
  readonly #budget: Budget;

  constructor(
    private readonly store: BlobStore,
    private readonly fingerprint: Fingerprint,
    private readonly counts: BlobStats,
  ) {
    this.#model = digest(JSON.stringify(fingerprint)).slice(0, 16);
    this.#budget = new Budget(store);
  }

  /** What the store has of the prompt past its first `held` tokens. */
  async read(home: Home, prompt: Prompt, held: number, signal: AbortSignal): Promise<Omit<SavedKv, "fingerprint">> {
    const names = new BlobNames(this.#model, prompt, home);
    const previous = folderOf({ ...home, cacheKey: home.previousCacheKey ?? home.cacheKey });
    const keys = names.choose(await this.#list([names.headFolder, names.ownFolder, previous], signal), held);
    const found = await Promise.all(keys.map((key) => this.#get(key, readKv, signal)));
    const kvs = found.filter((kv) => kv !== undefined);
    return { segments: kvs.flatMap((kv) => kv.segments), checkpoints: kvs.flatMap((kv) => kv.checkpoints) };
  }

  /** Writes what the store lacks, and deletes blobs that the conversation has moved on from. */
  async write(home: Home, prompt: Prompt, { segments, checkpoints }: Holdings, signal: AbortSignal): Promise<void> {
    const names = new BlobNames(this.#model, prompt, home);
    const listed = await this.#list([names.headFolder, names.ownFolder], signal);
    const portion = portionOf(home);
    const headFolder = names.headFolder === names.ownFolder ? undefined : names.headFolder;
    await this.#link(home, { headFolder, listed }, signal);
    const others = new Map(listed.filter((blob) => !isLink(blob)).map((blob) => [untagged(blob.key), blob]));
    let bytes = 0;
    const put = async (key: string, read: () => Promise<Partial<SavedKv>>): Promise<void> => {
      bytes += others.get(key)?.bytes ?? 0;
      if (others.delete(key) || bytes > this.store.maxBytes) return;
      const parts = await frameKv({ fingerprint: this.fingerprint, segments: [], checkpoints: [], ...(await read()) });
      bytes += sizeOf(parts);
      if (bytes <= this.store.maxBytes)
        await this.#put(home, key.startsWith(portion.folder) ? key + portion.tag : key, parts, signal);
    };
    for (const { start, end, read } of segments)
      await put(names.keyOf(start, end), async () => ({ segments: [await read()] }));
    for (const each of checkpoints)
      await put(names.keyOf(each.length, each.length), async () => ({ checkpoints: [each] }));

    if (isVoid(home.claim)) return;
    const unused = [...others.values()].filter(({ key }) => key.startsWith(names.ownFolder));
    const reach = segments.at(-1)?.end ?? 0;
    // Blobs past our end may be a later turn's, from another process.
    const leftBehind = (): BlobInfo[] => unused.filter(({ key }) => (names.parse(key)?.start ?? reach) < reach);
    const stale = isWholeHistory(home) ? this.#budget.crowdedOut(unused, names) : leftBehind();
    await deleteBlobs(this.store, stale, signal);
    const gone = new Set(stale);
    const remaining = listed.filter((blob) => !isLink(blob) && !gone.has(blob)).map(({ key }) => key);
    await unlinkEmpty(this.store, listed.filter(isLink), [...remaining, portion.tag], signal);
    await this.#budget.enforce(signal);
  }

  async readNote<T>(home: Home, names: readonly string[], signal: AbortSignal): Promise<T | undefined> {
    const keys = names.map((name) => noteKey(folderOf(home), this.#model, name));
    return (await Promise.all(keys.map((key) => this.#get(key, (from) => from.json<T>("A note"), signal)))).findLast(
      Boolean,
    );
  }

  async writeNote(home: Home, name: string, note: unknown, signal: AbortSignal): Promise<void> {
    if (home.claim?.holders.length)
      await this.#link(home, { listed: await this.#list([folderOf(home)], signal) }, signal);
    await this.#put(home, noteKey(folderOf(home), this.#model, name), await frameSections(note), signal);
  }

  async #link(home: Home, found: { headFolder?: string; listed: BlobInfo[] }, signal: AbortSignal): Promise<void> {
    if (!isVoid(home.claim))
      this.#budget.spend(await link(this.store, portionOf(home), { ...found, claim: home.claim }, signal));
  }

  async #list(folders: readonly string[], signal: AbortSignal): Promise<BlobInfo[]> {
    return (await Promise.all([...new Set(folders)].map((folder) => this.store.list(folder, signal)))).flat();
  }

  /** Undefined if the blob is missing or damaged. A damaged one is deleted, so that it is written again. */
  async #get<T>(key: string, parse: (from: SectionReader) => Promise<T>, signal: AbortSignal): Promise<T | undefined> {
    const bytes = await this.store.get(key, signal).catch((error) => {
      // A note is asked for without knowing that it exists, whereas a segment was listed.
      if (parse === readKv && !signal.aborted) countFailure(this.counts, error);
    });
    if (bytes === undefined) return undefined;
    this.counts.readBytes += bytes.length;
    const reader = new SectionReader({ size: bytes.length, read: (at, length) => bytes.subarray(at, at + length) });
    return parse(reader).catch(async () => void (await deleteBlobs(this.store, [{ key }], signal)));
  }

  async #put({ claim }: Home, key: string, parts: readonly Uint8Array[], signal: AbortSignal): Promise<void> {
    if (isVoid(claim)) return;
    await this.store.put(key, parts, signal);
    // The erasure may have stopped waiting for this write, whose own time may be up too.
    if (isVoid(claim)) return this.store.delete([key], new AbortController().signal);
    this.counts.writtenBytes += sizeOf(parts);
    this.#budget.spend(sizeOf(parts));
  }
}

function sizeOf(parts: readonly Uint8Array[]): number {
  return parts.reduce((sum, { length }) => sum + length, 0);
}
