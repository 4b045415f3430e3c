import { defer } from "../core/lifetime";
import type { Sequence } from "../kv/prefix-cache";
import type { Sampler } from "../llama/sampler";
import type { Prompt } from "../prompt/prompt";

export interface JobOptions {
  /** Jobs of one owner queue behind each other, and owners take turns. */
  owner: string | undefined;
  background: boolean;
  /** Without it, the job only evaluates its prompt. */
  output?: {
    sampler: Sampler;
    /** The most tokens that the sequence may come to hold. */
    room: number;
    /** Returns whether to go on. */
    onToken(token: number, logits: () => Float32Array): boolean;
  };
}

export type JobEnd = "done" | "outOfRoom" | "cancelled";

/** One prompt's way through the scheduler. It can lose its sequence and go on in another. */
export class Job {
  /** The prompt, with space after it for the tokens to be sampled. */
  readonly contents: Prompt;
  /** How many of those tokens are known. */
  length: number;
  sequence: Sequence | undefined;
  cachedTokens: number | undefined;
  evaluatedTokens = 0;
  readonly promptLength: number;
  readonly #result = defer<JobEnd>();
  #ended = false;

  constructor(
    prompt: Prompt,
    readonly options: JobOptions,
  ) {
    this.length = this.promptLength = prompt.tokens.length;
    const tokens = new Int32Array(options.output?.room ?? this.length).fill(-1);
    tokens.set(prompt.tokens);
    this.contents = { ...prompt, tokens };
  }

  get result(): Promise<JobEnd> {
    return this.#result.promise;
  }

  get ended(): boolean {
    return this.#ended;
  }

  /** The prompt and the tokens sampled so far. */
  get known(): Prompt {
    return { ...this.contents, tokens: this.contents.tokens.subarray(0, this.length) };
  }

  /** Sampling needs logits, which only evaluating the last token gives. */
  get reusable(): number {
    return this.options.output ? this.length - 1 : this.length;
  }

  get pending(): number {
    return this.length - (this.sequence?.length ?? 0);
  }

  accept(token: number, logits: () => Float32Array): void {
    try {
      if (!this.options.output!.onToken(token, logits)) this.end("done");
      else if (this.length === this.contents.tokens.length) this.end("outOfRoom");
      else this.contents.tokens[this.length++] = token;
    } catch (error) {
      // The other jobs of the step go on.
      this.fail(error);
    }
  }

  end(end: JobEnd): void {
    this.#ended = true;
    this.#result.resolve(end);
  }

  fail(error: unknown): void {
    this.#ended = true;
    this.#result.reject(error);
  }
}
