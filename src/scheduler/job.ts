import { KvchatError } from "../core/errors";
import { defer } from "../core/lifetime";
import type { Sequence } from "../kv/cells";
import type { Run } from "../llama/context";
import type { Sampler } from "../llama/sampler";
import { type Prompt, reusableLength } from "../prompt/prompt";
import { cellsOf, positionAt, type Span } from "../prompt/spans";

export interface JobOutput {
  sampler: Sampler;
  /** The most tokens that may follow the prompt. */
  room: number;
  /** Returns whether to go on. */
  onToken(token: number, logits: () => Float32Array): boolean;
}

/** What is sampled once matching a reply has taken more than its share of work. */
const GAVE_UP = -2;

export type JobEnd = "done" | "outOfRoom" | "cancelled";

/** One prompt's way through the scheduler. It can lose its sequence and go on in another. */
export class Job {
  /** The prompt, with space after it for the tokens to be sampled. */
  readonly contents: Prompt;
  /** How many of those tokens are known. */
  length: number;
  readonly promptLength: number;
  /** For `usage`, which counts the cells of media as tokens. Undefined until the job first runs. */
  cachedTokens: number | undefined;
  /** How far the cache then agreed with the prompt. Models that need checkpoints may reuse less. */
  heldTokens: number | undefined;
  evaluatedTokens = 0;
  ended = false;
  /** Given in order, when a job starts or is first in line. Later tickets give way to earlier ones. */
  ticket = Infinity;
  readonly #outcome = defer<JobEnd>();
  readonly result = this.#outcome.promise;

  constructor(
    prompt: Prompt,
    /** Jobs of one owner queue behind each other, and owners take turns. */
    readonly owner: string | undefined,
    readonly background: boolean,
    /** Without it, the job only evaluates its prompt. */
    readonly output?: JobOutput,
  ) {
    this.length = this.promptLength = prompt.tokens.length;
    const tokens = new Int32Array(this.length + (output?.room ?? 0)).fill(-1);
    tokens.set(prompt.tokens);
    // A job that was paused gets back all that it had generated.
    const lastStop = (at: number): number => (at < this.promptLength ? reusableLength(prompt, at) : at);
    this.contents = { ...prompt, tokens, lastStop };
  }

  get hasStarted(): boolean {
    return this.cachedTokens !== undefined;
  }

  /** The prompt and the tokens sampled so far. */
  get known(): Prompt {
    return { ...this.contents, tokens: this.contents.tokens.subarray(0, this.length) };
  }

  /** Sampling needs logits, which only evaluating the last token gives. */
  get reusable(): number {
    return this.output ? this.length - 1 : this.length;
  }

  accept(token: number, logits: () => Float32Array): void {
    try {
      if (token === GAVE_UP)
        throw new KvchatError("INVALID_ARGUMENT", "The grammar is too ambiguous to follow any further");
      if (token < 0) throw noTokenError(logits());
      if (!this.output?.onToken(token, logits)) this.end("done");
      else if (this.length === this.contents.tokens.length) this.end("outOfRoom");
      else this.contents.tokens[this.length++] = token;
    } catch (error) {
      // The other jobs of the step go on.
      this.fail(error);
    }
  }

  end(end: JobEnd): void {
    this.ended = true;
    this.#outcome.resolve(end);
  }

  fail(error: unknown): void {
    this.ended = true;
    this.#outcome.reject(error);
  }
}

function noTokenError(logits: Float32Array): KvchatError {
  if (logits.some(Number.isFinite))
    return new KvchatError("INVALID_ARGUMENT", "No token can follow: the grammar or biases rule out every one");
  const cause = "The model's output is NaN, so its weights, an adapter or the restored KV state must be damaged";
  return new KvchatError("INVALID_MODEL", `${cause}. Download the model again.`);
}

/** A job while it has a sequence. */
export class RunningJob {
  constructor(
    readonly job: Job,
    readonly sequence: Sequence,
  ) {}

  /** The known tokens that are yet to be evaluated: many in a prefill, and one in a stream. */
  get pending(): number {
    return this.job.length - this.sequence.length;
  }

  /** Given if what comes next is not text. */
  get nextMedia(): Span | undefined {
    return this.job.contents.media.find(({ start }) => start === this.sequence.length && this.pending > 0);
  }

  /** Its part of a batch: `count` known tokens, then the guesses that stand after them. */
  run(count: number, guessed: number): Run {
    const { id, length } = this.sequence;
    const sampler = count === this.pending ? this.job.output?.sampler : undefined;
    const tokens = this.job.contents.tokens.subarray(length, length + count + guessed);
    return { sequence: id, tokens, position: positionAt(this.job.contents, length), sampler, guessed };
  }

  /** Takes in a batch that evaluated `count` known tokens, confirmed some guesses and sampled one more token. */
  advance(count: number, confirmed: number, sampled: number, logits: (row: number) => Float32Array): void {
    const { job, sequence } = this;
    const promptCells = (): number => cellsOf(job.contents, Math.min(sequence.length, job.promptLength));
    const before = promptCells();
    sequence.length += count;
    job.evaluatedTokens += promptCells() - before;
    const drawn =
      this.pending > 0 ? [] : [...job.contents.tokens.subarray(job.length, job.length + confirmed), sampled];
    for (const [row, token] of drawn.entries()) {
      if (!job.output) job.end("done");
      if (job.ended) break;
      // The token before this one was a right guess, so it has been evaluated already.
      if (row > 0) sequence.length++;
      job.accept(token, () => logits(row));
    }
    if (job.output) sequence.settled = sequence.length;
  }
}
