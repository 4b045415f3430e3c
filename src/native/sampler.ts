import type { ModelHandle, SamplerHandle } from "../../binding/addon";
import { addon } from "../../binding/load";
import { expectOptions } from "../expect";
import { expectTokens, handleOf } from "./arguments";
import type { Model } from "./model";
import { readSamplingOptions, type SamplingOptions, samplingOptionNames } from "./sampling-options";

/** Picks the tokens of one reply. Pass it to `Context.decode`, which samples off the event loop. */
export class Sampler implements Disposable {
  /** @internal */
  readonly handle: SamplerHandle;
  readonly #model: ModelHandle;
  #disposed = false;

  constructor(model: Model, options: SamplingOptions = {}) {
    this.#model = handleOf(model, "Model");
    expectOptions(options, "the sampling options", samplingOptionNames);
    this.handle = addon().samplerCreate(this.#model, readSamplingOptions(options));
  }

  /** Shows the penalties tokens that this sampler did not pick, such as the prompt's. */
  accept(tokens: Int32Array): void {
    addon().samplerAccept(this.#model, this.handle, expectTokens(tokens));
  }

  dispose(): void {
    if (!this.#disposed) addon().samplerRelease(this.handle);
    this.#disposed = true;
  }

  [Symbol.dispose](): void {
    this.dispose();
  }
}
