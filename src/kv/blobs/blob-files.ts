import { isVoid } from "../../core/claims";
import { digest } from "../../core/digest";
import type { Home } from "../../core/engine";
import { isWholeHistory } from "../../core/engine";
import type { Allocate, Checkpoint, Fingerprint, Piece, Segment, Unread } from "../../core/saved-kv";
import type { Prompt } from "../../prompt/prompt";
import { frameData, frameIndex, frameJson, readKv, SectionReader } from "../format";
import type { Holdings } from "../holdings";
import { AHEAD_BYTES, allocateFresh, readAhead } from "../read-ahead";
import { type Incoming, partOf } from "../transfer";
import type { BlobInfo, BlobStore } from "./blob-store";
import { Budget } from "./budget";
import { type BlobStats, countFailure, type OffTheClock } from "./deadlines";
import { isLink, link, unlinkEmpty } from "./links";
import { type BlobName, BlobNames, chooseBlobs, deleteBlobs, folderOf, noteKey, portionOf } from "./names";

type Part = Unread<Segment> | Unread<Checkpoint>;

/** Reads and writes one model's segments, checkpoints and notes as blobs. */
export class BlobFiles {
  readonly #model: string;
  readonly #budget: Budget;
  readonly #aheadBytes: number;

  constructor(
    private readonly store: BlobStore,
    private readonly fingerprint: Fingerprint,
    private readonly counts: BlobStats,
  ) {
    this.#model = digest(JSON.stringify(fingerprint)).slice(0, 16);
    this.#budget = new Budget(store);
    this.#aheadBytes = AHEAD_BYTES[store.isLocal ? "local" : "remote"];
  }

  /** What the store has of the prompt past its first `held` tokens. */
  async find(home: Home, prompt: Prompt, held: number, signal: AbortSignal): Promise<Incoming> {
    const names = new BlobNames(this.#model, prompt, home);
    const previous = folderOf({ ...home, cacheKey: home.previousCacheKey ?? home.cacheKey });
    const found = await names.entering(await this.#list([names.headFolder, names.ownFolder, previous], signal));
    const parts: Incoming["parts"] = chooseBlobs(found, held).map(({ key, bytes, start, end }) => ({
      bytes,
      // The RAM tier keeps a checkpoint's data, so that gets memory of its own.
      read: (allocate) => this.#get(key, readPart, signal, start < end ? allocate : undefined),
    }));
    return { parts, aheadBytes: this.#aheadBytes };
  }

  /** Writes what the store lacks, and deletes blobs that the conversation has moved on from. */
  async write(home: Home, prompt: Prompt, holdings: Holdings, signal: AbortSignal, onPut: OffTheClock): Promise<void> {
    const names = new BlobNames(this.#model, prompt, home);
    const listed = await this.#list([names.headFolder, names.ownFolder], signal);
    const portion = portionOf(home);
    const headFolder = names.headFolder === names.ownFolder ? undefined : names.headFolder;
    await this.#link(home, { headFolder, listed }, signal);
    const { present, missing } = divide(holdings, await names.entering(listed), this.store.maxBytes);
    for await (const { start, end, parts } of readAhead(
      missing.map((part) => this.#framed(part)),
      this.#aheadBytes,
    )) {
      if (parts === undefined) return void this.counts.skipped++;
      const key = names.keyOf(start, end);
      await this.#put(home, key.startsWith(portion.folder) ? key + portion.tag : key, parts, signal);
      await onPut();
    }

    if (isVoid(home.claim)) return;
    const unused = listed.filter(
      (blob) => !isLink(blob) && !present.has(blob.key) && blob.key.startsWith(names.ownFolder),
    );
    const reach = holdings.length;
    // Blobs past our end may be a later turn's, from another process.
    const leftBehind = (): BlobInfo[] => unused.filter((blob) => (names.parse(blob)?.start ?? reach) < reach);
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
    await this.#put(home, noteKey(folderOf(home), this.#model, name), await frameJson(note), signal);
  }

  /** One segment or checkpoint, as a whole blob. It has no `parts` if it has left the cache meanwhile. */
  #framed(part: Part): Piece<{ start: number; end: number; parts?: Uint8Array[] }> {
    const isSegment = "tokens" in part;
    const kv = {
      fingerprint: this.fingerprint,
      segments: isSegment ? [part] : [],
      checkpoints: isSegment ? [] : [part],
    };
    const [start, end] = isSegment ? [part.start, part.start + part.tokens.length] : [part.length, part.length];
    return {
      bytes: part.bytes,
      read: async (allocate) => {
        const data = await part.read(this.store.isLocal ? allocate : allocateFresh).catch(() => undefined);
        return { start, end, parts: data && [...(await frameIndex(kv)), ...(await frameData(data))] };
      },
    };
  }

  async #link(home: Home, found: { headFolder?: string; listed: BlobInfo[] }, signal: AbortSignal): Promise<void> {
    if (!isVoid(home.claim))
      this.#budget.spend(await link(this.store, portionOf(home), { ...found, claim: home.claim }, signal));
  }

  async #list(folders: readonly string[], signal: AbortSignal): Promise<BlobInfo[]> {
    return (await Promise.all([...new Set(folders)].map((folder) => this.store.list(folder, signal)))).flat();
  }

  /** Undefined if the blob is missing or damaged. A damaged one is deleted, so that it is written again. */
  async #get<T>(
    key: string,
    parse: (from: SectionReader) => Promise<T>,
    signal: AbortSignal,
    allocate?: Allocate,
  ): Promise<T | undefined> {
    const bytes = await this.store.get(key, signal, allocate).catch((error) => {
      // A note is asked for without knowing that it exists, whereas a segment was listed.
      if (parse === readPart && !signal.aborted) countFailure(this.counts, error);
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

/** Which of the `found` blobs serve a prompt, and what they lack of its holdings, as far as `maxBytes` goes. */
function divide(
  holdings: Holdings,
  found: readonly BlobName[],
  maxBytes: number,
): { present: Set<string>; missing: Part[] } {
  const [present, missing] = [new Set<string>(), [] as Part[]];
  let bytes = 0;
  const use = (blob: BlobName | undefined, part: Part): void => {
    bytes += (blob ?? part).bytes;
    if (blob) present.add(blob.key);
    else if (bytes <= maxBytes) missing.push(part);
  };
  for (let at = 0; at < holdings.length; ) {
    const blob = found.find(({ fits, start, end }) => fits && start <= at && at < end);
    const segment = holdings.segmentAt(at);
    use(blob, segment);
    at = blob?.end ?? at + segment.tokens.length;
  }
  for (const each of holdings.checkpoints)
    use(
      found.find(({ start, end }) => start === end && end === each.length),
      each,
    );
  return { present, missing };
}

async function readPart(reader: SectionReader): Promise<Segment | Checkpoint | undefined> {
  const { segments, checkpoints } = await readKv(reader);
  const [unread] = [...segments, ...checkpoints];
  return unread && partOf(unread).read(allocateFresh);
}

function sizeOf(parts: readonly Uint8Array[]): number {
  return parts.reduce((sum, { length }) => sum + length, 0);
}
