import { isVoid } from "../core/claims";
import { KvchatError } from "../core/errors";
import { Context } from "../llama/context";
import type { Model } from "../llama/model";
import type { Sampler } from "../llama/sampler";
import { joinTokens, Tokenizer } from "../llama/tokenizer";
import { type Scoped, shareableLength } from "../prompt/prompt";
import type { RunningJob } from "./job";
import { type Drafter, type Guess, type IsWorthMore, MAX_GUESSES } from "./speculator";

/** The draft model sees only the end of a prompt, so a long one costs it no more. It starts from the `least` latest tokens. */
const VIEW = { least: 192, most: 1024 };
/** While guessing does not pay, it is still tried this often. */
const PROBE_INTERVAL = 32;
/** The further a guess leads the draft model's second choice, in logits, the likelier it is right. */
const KINDS = [
  { lead: 3, prior: 0.91 },
  { lead: 1.5, prior: 0.72 },
  { lead: 0.6, prior: 0.52 },
  { lead: 0, prior: 0.36 },
];
const PRIORS = KINDS.map(({ prior }) => prior);
const SAMPLE_TEXT = "Tokens must mean the same: 1234, 你好, \t{}.";

/** A sequence of the draft model holds a prompt's first token, and then its tokens from `from` on. */
type View = { contents: Scoped; from: number };

/** Guesses with a small model of the same vocabulary. Its sequences mirror the main model's by id. */
export class ModelDrafter implements Drafter {
  readonly #views = new Map<number, View>();
  #tokenMs = 0;
  #stepsPassed = 0;

  private constructor(
    private readonly model: Model,
    private readonly context: Context,
    private readonly vocabulary: { own: number; main: number },
  ) {}

  /** Owns `model` from here on. */
  static async create(model: Model, main: Model, mainContext: Context): Promise<ModelDrafter> {
    const [own, theirs] = [new Tokenizer(model), new Tokenizer(main)];
    if (own.encode(SAMPLE_TEXT).join() !== theirs.encode(SAMPLE_TEXT).join() || model.info.memory !== "dense")
      throw new KvchatError("INVALID_MODEL", "A draft model needs the main model's vocabulary, and plain attention");
    const { sequences } = mainContext.info;
    const options = {
      size: sequences * (VIEW.most + MAX_GUESSES),
      sequences,
      batchSize: Math.max(sequences, VIEW.least + 1),
    };
    return new ModelDrafter(model, await Context.create(model, options, mainContext), {
      own: own.size,
      main: theirs.size,
    });
  }

  async guess(running: RunningJob, isWorthMore: IsWorthMore): Promise<Guess | undefined> {
    const { job, sequence } = running;
    if (!job.output || !(isWorthMore([], PRIORS, this.#tokenMs) || ++this.#stepsPassed % PROBE_INTERVAL === 0))
      return undefined;
    using sampler = job.output.sampler.imitation(this.model);
    const [guesses, priors] = [[] as number[], [] as number[]];
    const all = joinTokens([job.known.tokens, new Int32Array(MAX_GUESSES)]);
    let tokens = this.#catchUp(running, { ...job.contents, tokens: all });
    do {
      const token = await this.#next(sequence.id, tokens, sampler);
      if (token < 0 || token >= this.vocabulary.main) break;
      all[job.length + guesses.length] = token;
      guesses.push(token);
      priors.push(KINDS.find(({ lead }) => sampler.lead >= lead)?.prior ?? 0);
      tokens = Int32Array.of(token);
    } while (isWorthMore(priors, PRIORS, this.#tokenMs));
    return guesses.length > 0 ? { tokens: Int32Array.from(guesses), priors } : undefined;
  }

  purge(): void {
    for (const [sequence, { contents }] of this.#views) {
      if (!isVoid(contents.claim)) continue;
      this.context.remove(sequence);
      this.#views.delete(sequence);
    }
  }

  async dispose(): Promise<void> {
    await this.context.dispose();
    await this.model.dispose();
  }

  /** Cuts the draft sequence back to what the job agrees with, or starts it afresh. Returns the tokens that it then lacks. */
  #catchUp({ job: { length }, sequence: { id } }: RunningJob, contents: Scoped): Int32Array {
    const view = this.#views.get(id);
    const held = view ? Math.min(view.from + this.context.length(id) - 1, length - 1) : 0;
    const agreed = view ? shareableLength(view.contents, held, contents) : 0;
    const goesOn = view && agreed >= Math.max(view.from, length - VIEW.least) && length - view.from < VIEW.most;
    const from = goesOn ? view.from : Math.max(1, length - VIEW.least);
    this.#views.set(id, { contents, from });
    this.context.remove(id, goesOn ? agreed - from + 1 : 0);
    const { tokens } = contents;
    const lacking = goesOn
      ? tokens.subarray(agreed, length)
      : joinTokens([tokens.subarray(0, 1), tokens.subarray(from, length)]);
    return lacking.map((token) => (token >= 0 && token < this.vocabulary.own ? token : 0));
  }

  async #next(sequence: number, tokens: Int32Array, sampler: Sampler): Promise<number> {
    const startedAt = performance.now();
    const { sampled } = await this.context.decode([{ sequence, tokens, sampler }]);
    const elapsed = performance.now() - startedAt;
    // A few tokens take as long as one.
    if (tokens.length <= 2) this.#tokenMs += (elapsed - this.#tokenMs) * (this.#tokenMs === 0 ? 1 : 0.1);
    return sampled[0] ?? -1;
  }
}
