import type { Checkpoint, Fingerprint, SavedKv, Segment } from "../core/saved-kv";
import { commonLength, type Prompt } from "../prompt/prompt";
import { positionAt, wholeSpans } from "../prompt/spans";
import { describeMismatch } from "./fingerprint";
import type { PrefixCache } from "./prefix-cache";

/** What the cache holds of a prompt. A segment is only copied out if it is read. */
export interface Holdings {
  segments: readonly { start: number; end: number; read(): Promise<Segment> }[];
  checkpoints: readonly Checkpoint[];
}

/** Carries a prompt's KV state out of the cache and back, for snapshots and blobs alike. */
export class Transfer {
  constructor(
    private readonly cache: PrefixCache,
    /** Runs a task while nothing decodes. Each task here moves one segment, so streams go on meanwhile. */
    private readonly betweenSteps: <T>(task: () => Promise<T>) => Promise<T>,
    private readonly fingerprint: () => Promise<Fingerprint>,
  ) {}

  holdingsOf(prompt: Prompt): Promise<Holdings> {
    const { cache } = this;
    // Shifted cells are approximate, and must not pass for exact ones later.
    const limit = prompt.mayShift ? prompt.headLength : prompt.tokens.length;
    return cache.ram.overBudgetDuring(async () => {
      await this.#storeLive(prompt, limit);
      const { segments, length } = cache.ram.find(prompt, limit);
      const checkpointAt = (at: number): Checkpoint | [] =>
        cache.ram.find(prompt, Math.min(at, limit)).checkpoint ?? [];
      return {
        checkpoints: [...new Set([...prompt.boundaries, limit].flatMap(checkpointAt))],
        segments: segments.map(({ start, tokens, data }, index) => {
          // A copy, since erasing may shorten the tier's own before it is read.
          const segment = { start, tokens, data };
          const end = segments[index + 1]?.start ?? length;
          // The rest of a segment belongs to another branch or conversation.
          const isWhole = end === start + tokens.length;
          const shorten = (): Promise<Segment> => cache.shortened(segment, end, positionAt(prompt, end));
          return { start, end, read: async () => (isWhole ? segment : this.betweenSteps(shorten)) };
        }),
      };
    });
  }

  /** The caller vouches that the tokens before each part are the prompt's. */
  adopt(prompt: Prompt, { segments, checkpoints }: Omit<SavedKv, "fingerprint">): Promise<void> {
    const { cache } = this;
    return cache.ram.overBudgetDuring(async () => {
      // A segment needs those before it, which may so far be only live.
      await this.#storeLive(prompt, segments[0]?.start ?? 0);
      for (const segment of segments) {
        const { start, tokens } = segment;
        const end = wholeSpans(prompt, start + commonLength(tokens, prompt.tokens, Infinity, 0, start));
        // The rest is another chat's text, which must not stay under this one's claim.
        const shorten = (): Promise<Segment> => cache.shortened(segment, end, positionAt(prompt, end));
        const own = end < start + tokens.length ? await this.betweenSteps(shorten).catch(() => undefined) : segment;
        if (own) cache.ram.addSegment(prompt, own);
      }
      for (const checkpoint of checkpoints) cache.ram.addCheckpoint(prompt, checkpoint);
      if (cache.ram.bytes > cache.ram.budget) await this.betweenSteps(() => cache.makeLive(prompt));
    });
  }

  async export(prompt: Prompt): Promise<SavedKv> {
    const [holdings, fingerprint] = await Promise.all([this.holdingsOf(prompt), this.fingerprint()]);
    const segments = [];
    for (const { read } of holdings.segments) segments.push(await read());
    return { fingerprint, segments, checkpoints: holdings.checkpoints };
  }

  /** Adopts what fits the prompt, and says why if that is not all. */
  async import(prompt: Prompt, saved: SavedKv): Promise<string | undefined> {
    const mismatch = describeMismatch(saved.fingerprint, await this.fingerprint());
    if (mismatch) return mismatch;
    if (saved.segments.length === 0) return "Nothing of the conversation was cached when it was saved";
    const segments: Segment[] = [];
    let [common, total] = [0, 0];
    for (const segment of saved.segments) {
      const agreed = segment.start === common ? commonLength(segment.tokens, prompt.tokens, Infinity, 0, common) : 0;
      if (agreed > 0) segments.push(segment);
      common += agreed;
      total += segment.tokens.length;
    }
    await this.adopt(prompt, { segments, checkpoints: saved.checkpoints.filter(({ length }) => length <= common) });
    if (common === total) return undefined;
    return `The prompt has changed after ${common} of ${total} tokens, as with other tools or another template`;
  }

  async #storeLive(prompt: Prompt, limit: number): Promise<void> {
    while (limit > 0 && (await this.betweenSteps(() => this.cache.storeNextOf(prompt, limit))));
  }
}
