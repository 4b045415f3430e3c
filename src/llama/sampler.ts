import type { ModelHandle, SamplerHandle, SamplerParameters } from "../../binding/addon";
import { addon } from "../../binding/load";
import { expectBoolean, expectOptions } from "../core/expect";
import type { SamplingOptions } from "../core/generation-options";
import { expectTokens, handleOf } from "./arguments";
import type { Model } from "./model";
import { readSamplingOptions, samplingOptionNames } from "./sampling-options";

/** Picks the tokens of one reply. Pass it to `Context.decode`, which samples off the event loop. */
export class Sampler implements Disposable {
  /** @internal */
  readonly handle: SamplerHandle;
  readonly #model: ModelHandle;
  #disposed = false;

  constructor(model: Model, options?: SamplingOptions);
  /** @internal */
  constructor(model: Model, options: undefined, built: SamplerHandle);
  constructor(model: Model, options: SamplingOptions = {}, built?: SamplerHandle) {
    this.#model = handleOf(model, "Model");
    expectOptions(options, "the sampling options", samplingOptionNames);
    this.handle = built ?? addon().samplerCreate(this.#model, readSamplingOptions(options));
  }

  /**
   * Grammars and DRY take milliseconds to set up, so those are built off the event loop.
   * @internal
   */
  static async from(model: Model, parameters: SamplerParameters): Promise<Sampler> {
    const isSlow = parameters.format !== undefined || parameters.grammar !== "" || parameters.dryMultiplier > 0;
    const create = isSlow ? addon().samplerCreateAsync : addon().samplerCreate;
    return new Sampler(model, undefined, await create(model.handle, parameters));
  }

  /** Shows the penalties tokens that this sampler did not pick. Those `inReply` also advance the grammar. */
  accept(tokens: Int32Array, { inReply = false }: { inReply?: boolean } = {}): void {
    addon().samplerAccept(this.#model, this.handle, expectTokens(tokens), expectBoolean(inReply, "inReply"));
  }

  dispose(): void {
    if (!this.#disposed) addon().samplerRelease(this.handle);
    this.#disposed = true;
  }

  [Symbol.dispose](): void {
    this.dispose();
  }
}
