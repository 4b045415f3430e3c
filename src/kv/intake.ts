import { isVoid } from "../core/claims";
import { hasCode } from "../core/errors";
import type { Checkpoint, Segment } from "../core/saved-kv";
import { commonLength, type Prompt } from "../prompt/prompt";
import { positionAt, wholeSpans } from "../prompt/spans";
import type { Sequence } from "./cells";
import type { PrefixCache } from "./prefix-cache";

/**
 * Brings one prompt's saved segments into the cache, in order, and then its checkpoints, the latest first. Segments go
 * straight into live cells. No sequence is held between them, so if a turn takes it, the rest go to the RAM tier.
 */
export class Intake {
  #sequence: Sequence | undefined;
  #hasBegun = false;

  constructor(
    private readonly cache: PrefixCache,
    private readonly prompt: Prompt,
  ) {}

  /** Only between steps. The caller vouches that the tokens before the part are the prompt's. */
  async take(part: Segment | Checkpoint): Promise<void> {
    if (!isVoid(this.prompt.claim)) await ("tokens" in part ? this.#takeSegment(part) : this.#takeCheckpoint(part));
  }

  async #takeSegment({ start, tokens, data }: Segment): Promise<void> {
    const { cache, prompt } = this;
    const end = wholeSpans(prompt, start + commonLength(tokens, prompt.tokens, Infinity, 0, start));
    const held = cache.heldLength(prompt);
    if (held < start || held >= end || (held < prompt.headLength && end > prompt.headLength)) return;
    if (!this.#hasBegun && cache.memory.isDivisible) this.#sequence = await cache.gather(prompt);
    this.#hasBegun = true;
    if (await this.#extendLive(data, start, end)) return;
    // The data is only lent. Past `end` it is another chat's text, which must not stay under this one's claim.
    const isWhole = end === start + tokens.length;
    const own = isWhole ? new Uint8Array(data) : await cache.join([{ data, from: 0, to: positionAt(prompt, end) }]);
    if (cache.keeper.addPath(prompt, held).length === held) cache.ram.addSegment(prompt, end, own);
  }

  async #extendLive(data: Uint8Array, start: number, end: number): Promise<boolean> {
    const sequence = this.#sequence;
    if (sequence?.contents !== this.prompt || sequence.borrowed || sequence.length < start) return false;
    try {
      await this.cache.extend(sequence, data, end);
      return true;
    } catch (error) {
      if (hasCode(error, "CACHE_FULL")) return false;
      throw error;
    }
  }

  #takeCheckpoint(checkpoint: Checkpoint): Promise<void> {
    const { cache, prompt } = this;
    return cache.ram.overBudgetDuring(async () => {
      if (cache.memory.isDivisible && cache.heldLength(prompt) < checkpoint.length) return;
      cache.keeper.addPath(prompt, checkpoint.length);
      cache.ram.addCheckpoint(prompt, checkpoint);
      if (cache.ram.bytes > cache.ram.budget) await cache.makeLive(prompt);
    });
  }
}
