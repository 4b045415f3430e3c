import type { PrefixCache } from "../kv/prefix-cache";
import type { RunningJob } from "./job";

/** Stopping a prefill costs a pass over the weights. A checkpoint this many tokens earlier serves nearly as well. */
const NEAR_TOKENS = 64;

/** Takes checkpoints as prompts are evaluated, for models that need them. */
export class Checkpointer {
  readonly #stops = new WeakMap<RunningJob, number[]>();

  constructor(private readonly cache: PrefixCache) {}

  /** The next length at which the job's prefill must pause. */
  nextStop(running: RunningJob): number {
    return this.#stopsOf(running).find((at) => at > running.sequence.length) ?? Infinity;
  }

  /** Runs a step and takes the checkpoints that are due. One is copied only after the step, so that no token waits for it. */
  async around(jobs: readonly RunningJob[], step: () => Promise<boolean>): Promise<boolean> {
    const { cache } = this;
    const due = (): RunningJob[] => jobs.filter((running) => this.#stopsOf(running).includes(running.sequence.length));
    const before = due();
    const later = cache.memory.isDivisible ? before.pop() : undefined;
    for (const { sequence } of before) await cache.keeper.checkpoint(sequence);
    const held = later && cache.cells.hold(later.sequence);
    try {
      if (!(await step())) return false;
      if (held) await cache.keeper.checkpoint(held);
    } finally {
      if (held) cache.cells.clearSpares();
    }
    // These have no next step of this kind, or cannot be held.
    for (const { job, sequence, nextMedia } of due())
      if (job.ended || nextMedia || !cache.memory.isDivisible) await cache.keeper.checkpoint(sequence);
    return true;
  }

  #stopsOf(running: RunningJob): readonly number[] {
    if (!this.cache.memory.needsCheckpoints) return [];
    const stops = this.#stops.get(running) ?? this.#plan(running);
    this.#stops.set(running, stops);
    return stops;
  }

  /** A short message gets its checkpoint before it, where the sequence stands anyway. The head's is exact, as others share it. */
  #plan({ job: { contents }, sequence: { length: start } }: RunningJob): number[] {
    const stops: number[] = [];
    const known = this.cache.ram.find(contents, start).checkpoint?.length ?? 0;
    for (const boundary of contents.boundaries.filter((at) => at >= start)) {
      const isNear = (at: number): boolean => boundary !== contents.headLength && boundary - at <= NEAR_TOKENS;
      if (!isNear(stops.at(-1) ?? known)) stops.push(isNear(start) ? start : boundary);
    }
    return stops;
  }
}
