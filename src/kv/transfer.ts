import type { SavedState } from "../core/saved-kv";
import type { Prompt } from "../prompt/prompt";
import type { Scheduler } from "../scheduler/scheduler";
import type { Holdings } from "./blobs/blob-tier";
import type { PrefixCache } from "./prefix-cache";

/** Carries a prompt's state out of the cache and back, a segment between each two steps of the scheduler. */
export class Exporter {
  constructor(
    private readonly cache: PrefixCache,
    private readonly scheduler: Scheduler,
  ) {}

  holdingsOf(prompt: Prompt): Promise<Holdings> {
    const { cache, scheduler } = this;
    // Shifted cells are approximate, and must not pass for exact ones later.
    const limit = prompt.mayShift ? prompt.headLength : prompt.tokens.length;
    return cache.ram.holding(async () => {
      await this.#storeLive(prompt, limit);
      const { segments, length } = cache.ram.find(prompt, limit);
      const checkpoints = [...prompt.boundaries, limit].flatMap(
        (at) => cache.ram.find(prompt, Math.min(at, limit)).checkpoint ?? [],
      );
      return {
        checkpoints: [...new Set(checkpoints)],
        segments: segments.map((segment, index) => {
          const end = segments[index + 1]?.start ?? length;
          // The rest of a segment belongs to another branch or conversation.
          const isWhole = end === segment.start + segment.tokens.length;
          const read = async () => (isWhole ? segment : scheduler.betweenSteps(() => cache.shortened(segment, end)));
          return { start: segment.start, end, read };
        }),
      };
    });
  }

  /** The caller vouches that the tokens before each part are the prompt's. */
  adopt(prompt: Prompt, { segments, checkpoints }: Omit<SavedState, "fingerprint">): Promise<void> {
    const { cache, scheduler } = this;
    return cache.ram.holding(async () => {
      // A segment needs those before it, which may so far be only live.
      await this.#storeLive(prompt, segments[0]?.start ?? 0);
      for (const segment of segments) cache.ram.addSegment(prompt, segment);
      for (const checkpoint of checkpoints) cache.ram.addCheckpoint(prompt, checkpoint);
      if (cache.ram.bytes > cache.ram.budget) await scheduler.betweenSteps(() => cache.makeLive(prompt));
    });
  }

  async #storeLive(prompt: Prompt, limit: number): Promise<void> {
    while (limit > 0 && (await this.scheduler.betweenSteps(() => this.cache.storeNextOf(prompt, limit))));
  }
}
