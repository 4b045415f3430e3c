import type { ContextHandle, ContextInfo, Layers } from "../../binding/addon";
import { addon } from "../../binding/load";
import { expectArray, expectFunction, expectOneOf, is, type Options, optional, readOptions } from "../core/checks";
import { KvchatError } from "../core/errors";
import type { Allocate } from "../core/saved-kv";
import { expectFixedBytes, expectTokens, handleOf } from "./arguments";
import { type ContextOptions, readContextOptions } from "./context-options";
import type { Model } from "./model";
import type { Sampler } from "./sampler";

const runFields = {
  sequence: is.integer(0),
  tokens: expectTokens,
  /** Of the first token. Default: the one after the sequence's last. An image may skip some. */
  position: optional(is.integer(0)),
  /** Samples the token that follows. */
  sampler: optional((sampler: Sampler) => handleOf(sampler, "Sampler")),
  /** How many of the last tokens are guesses. The sampler goes on past each one that it confirms. */
  guessed: optional(is.integer(0), 0),
  /** How many of the last tokens keep their logits. Default: those that the sampler needs. */
  outputs: optional(is.integer(0)),
};

/** Tokens to add at the end of one sequence. */
export interface Run extends Options<typeof runFields> {}

export interface DecodeResult {
  /**
   * `"full"`: nothing was added. `"interrupted"`: remove the batch's tokens from its sequences, or clear
   * them if the model has recurrent layers.
   */
  status: "ok" | "full" | "interrupted";
  /** A token for each run; -1 without a sampler, or when the sampler ruled out every token. */
  sampled: Int32Array;
  /** For each run, how many guesses come before its sampled token. Remove the others from the sequence. */
  confirmed: Int32Array;
}

const saveOptions = { partial: optional(is.boolean, false) };
/** @internal */
export const STATUSES = ["ok", "full", "interrupted"] as const;

/**
 * A KV cache and the threads that compute on it. It does one thing at a time: while a promise is
 * pending, everything but `interrupt` and `dispose` throws `BUSY`.
 */
export class Context implements AsyncDisposable {
  /** @internal */
  readonly handle: ContextHandle;
  readonly info: Readonly<ContextInfo>;
  readonly #sizes: { vocabulary: number; embedding: number };
  #disposal: Promise<unknown> | undefined;

  private constructor(native: ContextHandle, vocabulary: number, embedding: number) {
    this.handle = native;
    this.info = Object.freeze(addon().contextDescribe(native));
    this.#sizes = { vocabulary, embedding };
  }

  /** With `threadsOf`, it computes on that context's threads, and the two take turns. */
  static async create(model: Model, options: ContextOptions = {}, threadsOf?: Context): Promise<Context> {
    const vocabularySize = addon().tokenizerDescribe(handleOf(model, "Model")).size;
    const shared = threadsOf === undefined ? undefined : handleOf(threadsOf, "Context");
    const parameters = { ...readContextOptions(options), ...(threadsOf && { threads: threadsOf.info.threads }) };
    const native = await addon()
      .contextCreate(model.handle, parameters, shared)
      .catch((cause) => {
        if (!/failed to allocate/.test(cause.message)) throw cause;
        const advice = "Lower contextSize or poolSize";
        throw new KvchatError("OUT_OF_MEMORY", `No memory for a KV pool of ${parameters.size} tokens. ${advice}.`, {
          cause,
        });
      });
    return new Context(native, vocabularySize, parameters.ranks ? 1 : model.info.embeddingSize);
  }

  /** Evaluates all runs as one batch and samples from it, off the event loop. */
  async decode(runs: readonly Run[]): Promise<DecodeResult> {
    const nativeRuns = Array.from(expectArray(runs, "runs", this.info.sequences), (run) => {
      const read = readOptions(runFields, run, "a run");
      return { ...read, outputs: read.outputs ?? (read.sampler ? read.guessed + 1 : 0) };
    });
    const count = nativeRuns.length;
    const out = new Int32Array(2 * count).fill(-1, 0, count);
    const status = STATUSES[await addon().decode(this.handle, nativeRuns, out)];
    return { status, sampled: out.subarray(0, count), confirmed: out.subarray(count) };
  }

  /** Ends the running `decode` early, on the CPU backend. */
  interrupt(): void {
    addon().contextInterrupt(this.handle);
  }

  /** One row of the last `decode`'s logits; rows count its outputs in order. */
  logits(row: number = 0, out: Float32Array = new Float32Array(this.#sizes.vocabulary)): Float32Array {
    addon().logits(this.handle, row, out);
    return out;
  }

  /** One vector for the tokens, pooled as the model says, or by their mean. It is not normalised. */
  async embed(tokens: Int32Array): Promise<Float32Array> {
    const [vector = new Float32Array()] = await this.embedAll([tokens]);
    return vector;
  }

  /** The same for several texts in one batch, which takes a sequence for each. */
  async embedAll(texts: readonly Int32Array[]): Promise<Float32Array[]> {
    const inputs = Array.from(expectArray(texts, "the texts' tokens", this.info.sequences), (each) =>
      expectTokens(each),
    );
    const size = this.#sizes.embedding;
    const out = new Float32Array(size * inputs.length);
    await addon().embed(this.handle, inputs, out);
    return inputs.map((_, index) => out.slice(index * size, (index + 1) * size));
  }

  /** The position that the sequence's next token will take. */
  length(sequence: number): number {
    return addon().sequenceLast(this.handle, sequence) + 1;
  }

  /** The oldest position still held, which is above 0 behind a sliding window; -1 when empty. */
  firstPosition(sequence: number): number {
    return addon().sequenceFirst(this.handle, sequence);
  }

  /** Removes positions from `from` up to `to`. False when a recurrent state cannot go back. */
  remove(sequence: number, from: number = 0, to?: number): boolean {
    return addon().sequenceRemove(this.handle, sequence, from, to);
  }

  /** Shares cells without copying them. A recurrent state is always shared whole, whatever the range. */
  copy(source: number, destination: number, from: number = 0, to?: number): void {
    addon().sequenceCopy(this.handle, source, destination, from, to);
  }

  /** Moves positions by `delta`, for every sequence that shares those cells. Needs `info.canShift`. */
  shift(sequence: number, delta: number, from: number = 0, to?: number): void {
    addon().sequenceShift(this.handle, sequence, delta, from, to);
  }

  /** The sequence's state. With `partial`, only what cannot be rewound: recurrent and sliding layers. */
  async save(sequence: number, options: Options<typeof saveOptions> = {}): Promise<Uint8Array> {
    const { partial } = readOptions(saveOptions, options, "save's options");
    return this.saveLayers(sequence, partial ? "partial" : "all");
  }

  /** @internal */
  async saveLayers(
    sequence: number,
    layers: Layers,
    allocate: Allocate = (bytes) => new Uint8Array(bytes),
  ): Promise<Uint8Array> {
    expectOneOf(layers, "layers", ["all", "partial", "unwindowed"]);
    const state = expectFunction(allocate, "allocate")(addon().sequenceStateSize(this.handle, sequence, layers));
    await addon().sequenceSave(this.handle, sequence, layers, state);
    return state;
  }

  /**
   * Replaces the sequence, or its `partial` layers, and empties it on failure. llama.cpp checks the
   * state's shape but not its values or model. `state`'s buffer can no longer be transferred.
   */
  async restore(sequence: number, state: Uint8Array, options: Options<typeof saveOptions> = {}): Promise<void> {
    const { partial } = readOptions(saveOptions, options, "restore's options");
    await addon().sequenceRestore(this.handle, sequence, partial ? "partial" : "all", expectFixedBytes(state, "state"));
  }

  /** The bytes of state in use, counting shared cells once. */
  usedBytes(): number {
    return addon().contextUsedBytes(this.handle);
  }

  /**
   * Says that about this many cells will be in use, which lets their memory come in larger pages.
   * @internal
   */
  expect(cells: number): void {
    addon().poolExpect(this.handle, cells);
  }

  /**
   * On the CPU, a cell takes memory from its first use. This gives back that of the cells that no sequence holds.
   * @internal
   */
  async trim(): Promise<void> {
    await addon().poolTrim(this.handle);
  }

  /** Interrupts a running call, waits for it and frees the cache. */
  async dispose(): Promise<void> {
    this.#disposal ??= addon().contextDispose(this.handle);
    await this.#disposal;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }
}
