import { isVoid } from "../core/claims";
import { KvchatError } from "../core/errors";
import { Context } from "../llama/context";
import type { Model } from "../llama/model";
import { Sampler } from "../llama/sampler";
import { Tokenizer } from "../llama/tokenizer";
import { type Scoped, shareableLength } from "../prompt/prompt";
import type { RunningJob } from "./job";
import type { Drafter, Guess } from "./speculator";

/** A long prompt is caught up on over several steps, so that the stream does not stall. */
const CATCH_UP = 128;
/** While guessing does not pay, it is still tried this often. */
const PROBE_INTERVAL = 16;
const PRIOR = 0.7;
const PROBE = "Tokens must mean the same: 1234, 你好, \t{}.";

/** Guesses with a small model of the same vocabulary. Its sequences mirror the main model's by id. */
export class ModelDrafter implements Drafter {
  readonly #held = new Map<number, Scoped>();
  readonly #sampler: Sampler;
  #steps = 0;

  private constructor(
    private readonly model: Model,
    private readonly context: Context,
    private readonly limits: { own: number; main: number },
  ) {
    this.#sampler = new Sampler(model, { temperature: 0 });
  }

  /** Owns `model` from here on. */
  static async create(model: Model, main: Model, mainContext: Context): Promise<ModelDrafter> {
    const [own, theirs] = [new Tokenizer(model), new Tokenizer(main)];
    if (own.encode(PROBE).join() !== theirs.encode(PROBE).join() || model.info.memory !== "dense")
      throw new KvchatError("INVALID_MODEL", "A draft model needs the main model's vocabulary, and plain attention");
    const { size, sequences } = mainContext.info;
    const context = await Context.create(model, { size, sequences }, mainContext);
    return new ModelDrafter(model, context, { own: own.size, main: theirs.size });
  }

  async guess(running: RunningJob, wanted: (prior: number) => number): Promise<Guess | undefined> {
    const length = wanted(PRIOR) || (++this.#steps % PROBE_INTERVAL === 0 ? 1 : 0);
    if (length === 0) return undefined;
    const [job, sequence] = [running.job, running.sequence.id];
    const held = this.#held.get(sequence);
    const kept = held
      ? shareableLength(held, Math.min(this.context.length(sequence), job.length - 1), job.contents)
      : 0;
    const end = Math.min(job.length, kept + CATCH_UP);
    this.context.remove(sequence, kept);

    const guesses: number[] = [];
    const all = new Int32Array(job.length + length);
    all.set(job.contents.tokens.subarray(0, job.length));
    this.#held.set(sequence, { ...job.contents, tokens: all });
    for (let from = kept, to = end; guesses.length < length; from = to++) {
      const tokens = all.subarray(from, to).map((token) => (token >= 0 && token < this.limits.own ? token : 0));
      const { status, sampled } = await this.context.decode([{ sequence, tokens, sampler: this.#sampler }]);
      if (status === "full") for (const other of this.#held.keys()) if (other !== sequence) this.context.remove(other);
      const [token = -1] = sampled;
      if (end < job.length || token < 0 || token >= this.limits.main) break;
      all[to] = token;
      guesses.push(token);
    }
    return guesses.length > 0 ? { tokens: Int32Array.from(guesses), prior: PRIOR } : undefined;
  }

  purge(): void {
    for (const [sequence, { claim }] of this.#held) {
      if (!isVoid(claim)) continue;
      this.context.remove(sequence);
      this.#held.delete(sequence);
    }
  }

  async dispose(): Promise<void> {
    await this.context.dispose();
    await this.model.dispose();
  }
}
