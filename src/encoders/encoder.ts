// What embedders and rerankers have in common: a model that gives one vector for each text.

import { expectArray, expectInteger, is, isOwner, isText, type Options, optional, readOptions } from "../core/checks";
import { KvchatError, throwIfAborted } from "../core/errors";
import { breathe } from "../core/lifetime";
import type { Progress } from "../core/progress";
import { following, untilAborted, withSignals } from "../core/signals";
import { WaitingRoom } from "../engines/local/waiting-room";
import { Context } from "../llama/context";
import { computeOptions } from "../llama/context-options";
import { type Model, weightOptions } from "../llama/model";
import { joinTokens, Tokenizer } from "../llama/tokenizer";
import { openModel } from "../models/resolve";
import { Batcher } from "./batcher";

const encoderOptions = {
  /** The most tokens in one text, or in a query and a document together. Default: 2048, or the model's own if less. */
  contextSize: optional(is.integer(8, 2 ** 16)),
  /** How many more calls may wait; further ones fail with `QUEUE_FULL`. Default 1024. */
  maxQueue: optional(is.integer(0), 1024),
  onProgress: optional(is.callback<(progress: Progress) => void>(), () => {}),
  threads: computeOptions.threads,
  ...weightOptions,
};
export interface EncoderOptions extends Options<typeof weightOptions>, Options<typeof encoderOptions> {}

const callOptions = {
  /** Cuts off the end of a text that is too long. Default: it is a `CONTEXT_OVERFLOW` error. */
  truncate: optional(is.boolean, false),
  /** When the queue is full, the owner with the most calls gives way. */
  owner: isOwner,
  signal: optional(is.signal),
  /** Receives the number of tokens that were evaluated. */
  onUsage: optional(is.callback<(tokens: number) => void>(), () => {}),
};
export interface EncodeTextsOptions extends Options<typeof callOptions> {}

/** The tokens that go before and after each text. */
export type Frame = { before: ArrayLike<number>; after: ArrayLike<number> };
export type EncoderParts = { model: Model; context: Context; contextSize: number; maxQueue: number };

const DEFAULT_CONTEXT_SIZE = 2048;
const MAX_TEXTS = 2 ** 17;
const TEXTS_IN_BATCH = 64;

/** `check` throws if the model is not of the right kind. */
export async function loadEncoderParts(
  source: string,
  options: EncoderOptions,
  ranks: boolean,
  check: (model: Model) => unknown,
): Promise<EncoderParts> {
  const {
    contextSize: wanted,
    maxQueue,
    onProgress,
    threads,
    ...weights
  } = readOptions(encoderOptions, options, "the options");
  const model = await openModel(source, weights, onProgress);
  try {
    await check(model);
    const trained = model.info.trainedContextSize;
    const size = expectInteger(wanted ?? Math.min(DEFAULT_CONTEXT_SIZE, trained), "contextSize", 8, trained);
    const sequences = Math.min(TEXTS_IN_BATCH, size);
    const context = await Context.create(model, { size, batchSize: size, sequences, threads, embeddings: true, ranks });
    return { model, context, contextSize: size, maxQueue };
  } catch (error) {
    await model.dispose();
    throw error;
  }
}

export abstract class Encoder implements AsyncDisposable {
  readonly model: Model;
  readonly tokenizer: Tokenizer;
  readonly contextSize: number;
  readonly #context: Context;
  readonly #batcher: Batcher;
  readonly #waitingRoom: WaitingRoom;
  readonly #closing = following().controller;

  constructor({ model, context, contextSize, maxQueue }: EncoderParts) {
    this.model = model;
    this.tokenizer = new Tokenizer(model);
    this.contextSize = contextSize;
    this.#context = context;
    this.#batcher = new Batcher(context);
    this.#waitingRoom = new WaitingRoom(1, maxQueue);
  }

  /** Fails unfinished calls with `DISPOSED`, and frees the model. */
  async dispose(): Promise<void> {
    this.#closing.abort(new KvchatError("DISPOSED", "The model was disposed"));
    await this.#context.dispose();
    await this.#batcher.loop;
    await this.model.dispose();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }

  /** `name` is what errors call the list of texts. */
  protected async encode(
    texts: readonly string[],
    name: string,
    options: EncodeTextsOptions,
    frameOf: () => Frame | Promise<Frame>,
  ): Promise<Float32Array[]> {
    const { truncate, owner, signal, onUsage } = readOptions(callOptions, options, "the options");
    const given = [...expectArray(texts, name, MAX_TEXTS)];
    const run = async (either: AbortSignal): Promise<Float32Array[]> => {
      const { before, after } = await frameOf();
      const room = this.contextSize - before.length - after.length;
      const inputs: Int32Array[] = [];
      for (const [index, text] of given.entries()) {
        const tokens = await this.tokenizer.encodeUpTo(isText(text, `${name}[${index}]`), room + 1);
        if (tokens.length > room && !truncate) throw this.tooLong(`${name}[${index}]`, room);
        const input = joinTokens([before, tokens.subarray(0, room), after]);
        // A model needs something to read, and some add nothing to an empty text.
        inputs.push(input.length > 0 ? input : this.tokenizer.encode(" "));
        await breathe();
        either.throwIfAborted();
      }
      const vectors = await this.#batcher.run(inputs, either);
      onUsage(inputs.reduce((sum, { length }) => sum + length, 0));
      return vectors;
    };
    const vectors = await this.#waitingRoom.admit(owner, signal, (seat) =>
      withSignals([seat.signal, this.#closing.signal], (either) => untilAborted(either, () => run(either))).catch(
        (error) => {
          // The waiting room has its own error for a call that lost its place.
          if (seat.signal.aborted) return [];
          throw error;
        },
      ),
    );
    throwIfAborted(signal, "The call");
    return vectors;
  }

  protected tooLong(name: string, room: number): KvchatError {
    const cause = `${name} takes more than the ${room} tokens that the model has room for`;
    return new KvchatError("CONTEXT_OVERFLOW", `${cause}. Split it, or pass truncate: true to cut off its end.`);
  }
}
