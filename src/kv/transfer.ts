import type { Allocate, Checkpoint, Fingerprint, Piece, SavedKv, Segment, Unread } from "../core/saved-kv";
import { commonLength, type Prompt } from "../prompt/prompt";
import { describeMismatch } from "./fingerprint";
import { type BetweenSteps, type Holdings, holdingsOf } from "./holdings";
import { Intake } from "./intake";
import type { PrefixCache } from "./prefix-cache";
import { allocateFresh, readAhead } from "./read-ahead";

export interface Incoming {
  /** Segments in order, then checkpoints, the latest first. One that is missing reads as undefined. */
  parts: readonly Piece<Segment | Checkpoint | undefined>[];
  aheadBytes?: number;
}

/** Carries a prompt's KV state out of the cache and back, for snapshots and blobs alike. Streams go on between pieces. */
export class Transfer {
  constructor(
    private readonly cache: PrefixCache,
    private readonly betweenSteps: BetweenSteps,
    private readonly fingerprint: () => Promise<Fingerprint>,
  ) {}

  holdingsOf(prompt: Prompt): Promise<Holdings> {
    return holdingsOf(this.cache, this.betweenSteps, prompt);
  }

  /** `whileBusy` is given each wait that is for the engine, and not for a read. */
  async adopt(
    prompt: Prompt,
    { parts, aheadBytes }: Incoming,
    whileBusy = (work: Promise<void>): Promise<void> => work,
  ): Promise<void> {
    const intake = new Intake(this.cache, prompt);
    let left = parts.length;
    for await (const part of readAhead(parts, aheadBytes)) {
      left--;
      if (part) await whileBusy(this.betweenSteps(() => intake.take(part), left > 0));
    }
  }

  async export(prompt: Prompt): Promise<SavedKv> {
    const fingerprint = await this.fingerprint();
    const { length, segmentAt, checkpoints } = await this.holdingsOf(prompt);
    const segments: Unread<Segment>[] = [];
    for (let start = 0; start < length; ) {
      const segment = segmentAt(start);
      segments.push(segment);
      start += segment.tokens.length;
    }
    return { fingerprint, segments, checkpoints };
  }

  /** Adopts what fits the prompt, and says why if that is not all. */
  async import(prompt: Prompt, saved: SavedKv): Promise<string | undefined> {
    const mismatch = describeMismatch(saved.fingerprint, await this.fingerprint());
    if (mismatch) return mismatch;
    if (saved.segments.length === 0) return "Nothing of the conversation was cached when it was saved";
    const segments: Unread<Segment>[] = [];
    let [common, total] = [0, 0];
    for (const segment of saved.segments) {
      const agreed = segment.start === common ? commonLength(segment.tokens, prompt.tokens, Infinity, 0, common) : 0;
      if (agreed > 0) segments.push(segment);
      common += agreed;
      total += segment.tokens.length;
    }
    const checkpoints = saved.checkpoints.filter(({ length }) => length <= common).toReversed();
    await this.adopt(prompt, { parts: [...segments, ...checkpoints].map(partOf) });
    if (common === total) return undefined;
    return `The prompt has changed after ${common} of ${total} tokens, as with other tools or another template`;
  }
}

/** The RAM tier keeps a checkpoint's data, so that gets memory of its own. */
export function partOf(unread: Unread<Segment> | Unread<Checkpoint>): Piece<Segment | Checkpoint> {
  const read = async (allocate: Allocate): Promise<Segment | Checkpoint> =>
    "tokens" in unread
      ? { start: unread.start, tokens: unread.tokens, data: await unread.read(allocate) }
      : { length: unread.length, data: await unread.read(allocateFresh) };
  return { bytes: unread.bytes, read };
}
