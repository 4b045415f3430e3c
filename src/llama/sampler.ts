import type { ModelHandle, SamplerHandle, SamplerParameters } from "../../binding/addon";
import { addon } from "../../binding/load";
import { type Checked, is, isText, type Options, optional, readOptions } from "../core/checks";
import { MAX_SEED, type SamplingOptions, samplingOptions } from "../core/generation-options";
import { compileGbnf } from "../grammar/gbnf";
import { expectTokens, handleOf } from "./arguments";
import type { Model } from "./model";
import { Tokenizer } from "./tokenizer";

export type SamplerSettings = Checked<typeof samplingOptions> &
  Partial<Pick<SamplerParameters, "format" | "genericCalls" | "opening" | "reasoningBudget">>;

/** What decides a draw, once penalties, biases and grammars have had their say. */
type Drawing = Pick<SamplerParameters, "temperature" | "topK" | "topP" | "minP" | "seed">;

const acceptOptions = { inReply: optional(is.boolean, false) };

/** Dividing by less would overflow, and the choice is the likeliest token anyway. */
const GREEDY_BELOW = 1e-4;

/** Picks the tokens of one reply. Pass it to `Context.decode`, which samples off the event loop. */
export class Sampler implements Disposable {
  /** @internal */
  readonly handle: SamplerHandle;
  readonly #model: ModelHandle;
  readonly #drawing: Drawing;
  #disposed = false;

  constructor(model: Model, options?: SamplingOptions);
  /** @internal */
  constructor(model: Model, options: SamplingOptions, built: SamplerHandle);
  constructor(model: Model, options: SamplingOptions = {}, built?: SamplerHandle) {
    this.#model = handleOf(model, "Model");
    const settings = readOptions(samplingOptions, options, "the sampling options");
    this.#drawing = drawingOf(settings);
    this.handle = built ?? addon().samplerCreate(this.#model, parametersOf(model, { ...settings, ...this.#drawing }));
  }

  /**
   * Grammars and DRY take milliseconds to set up, so those are built off the event loop. `formatGrammar` is the
   * format's own, in the matcher's dialect.
   * @internal
   */
  static async from(model: Model, settings: SamplerSettings, formatGrammar?: string): Promise<Sampler> {
    const drawing = drawingOf(settings);
    const parameters = {
      ...parametersOf(model, { ...settings, ...drawing }),
      ...(formatGrammar && { grammar: formatGrammar }),
    };
    const isSlow = parameters.format !== undefined || parameters.grammar !== "" || parameters.dryMultiplier > 0;
    const create = isSlow ? addon().samplerCreateAsync : addon().samplerCreate;
    return new Sampler(model, drawing, await create(model.handle, parameters));
  }

  /** Shows the penalties tokens that this sampler did not pick. Those `inReply` also advance the grammar. */
  accept(tokens: Int32Array, options: Options<typeof acceptOptions> = {}): void {
    const { inReply } = readOptions(acceptOptions, options, "accept's options");
    addon().samplerAccept(this.#model, this.handle, expectTokens(tokens), inReply);
  }

  /**
   * The text that the grammar would force after `text`. Undefined if `text` may not come next, or no grammar applies.
   * @internal
   */
  forcedAfter(text: string): string | undefined {
    return addon().samplerForcedAfter(this.handle, isText(text, "text"));
  }

  /**
   * A sampler for a draft model, which has the same luck in its next draws as this one will.
   * @internal
   */
  imitation(model: Model): Sampler {
    const imitation = new Sampler(model, this.#drawing);
    addon().samplerAlign(imitation.handle, this.handle);
    return imitation;
  }

  /**
   * How far the last token was ahead of the runner-up, in logits.
   * @internal
   */
  get lead(): number {
    return addon().samplerLead(this.handle);
  }

  dispose(): void {
    if (!this.#disposed) addon().samplerRelease(this.handle);
    this.#disposed = true;
  }

  [Symbol.dispose](): void {
    this.dispose();
  }
}

function drawingOf({ temperature, topK, topP, minP, seed }: SamplerSettings): Drawing {
  return { temperature, topK, topP, minP, seed: seed ?? Math.floor(Math.random() * MAX_SEED) };
}

function parametersOf(
  model: Model,
  { grammar, temperature, dry, xtc, reasoningBudget = -1, opening = "", ...same }: SamplerSettings & Drawing,
): SamplerParameters {
  let tokenizer: Tokenizer | undefined;
  const tokenOf = (text: string): number | undefined => {
    tokenizer ??= new Tokenizer(model);
    const tokens = tokenizer.encode(text, { parseSpecial: true, continues: true });
    return tokens.length === 1 ? tokens[0] : undefined;
  };
  return {
    ...same,
    grammar: grammar && [...compileGbnf(grammar, tokenOf)].join("\n"),
    temperature: temperature < GREEDY_BELOW ? 0 : temperature,
    reasoningBudget,
    opening,
    dryMultiplier: dry.multiplier,
    dryBase: dry.base,
    dryAllowedLength: dry.allowedLength,
    dryBreakers: dry.breakers,
    xtcProbability: xtc.probability,
    xtcThreshold: xtc.threshold,
  };
}
