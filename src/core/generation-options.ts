import { type Checked, expectObject, invalid, is, isText, type Options, optional, readOptions } from "./checks";

/** llama.cpp reads the next seed up as "random". */
export const MAX_SEED = 2 ** 32 - 2;
const MAX_GRAMMAR_LENGTH = 2 ** 16;
const MAX_NESTING = 100;

const dryOptions = {
  multiplier: is.number(0, 100),
  base: optional(is.number(1, 100), 1.75),
  allowedLength: optional(is.integer(1, 1000), 2),
  breakers: optional(is.list(is.string(40), 16), ["\n", ":", '"', "*"]),
};
const xtcOptions = { probability: is.number(0, 1), threshold: optional(is.number(0, 1), 0.1) };

export const samplingOptions = {
  /** 0 always picks the likeliest token. Default 0.8. */
  temperature: optional(is.number(0, 100), 0.8),
  /** 0 keeps every token. Default 40. */
  topK: optional(is.integer(0), 40),
  /** Default 0.95. */
  topP: optional(is.number(0, 1), 0.95),
  /** Default 0.05. */
  minP: optional(is.number(0, 1), 0.05),
  /** Default: random. */
  seed: optional(is.integer(0, MAX_SEED)),
  /** Default 1, which is off. */
  repeatPenalty: optional(is.number(0.01, 100), 1),
  frequencyPenalty: optional(is.number(-100, 100), 0),
  presencePenalty: optional(is.number(-100, 100), 0),
  /** How many recent tokens the penalties and DRY look at. Default 64. */
  penaltyWindow: optional(is.integer(0, 2 ** 20), 64),
  /** Penalises tokens that would extend a repeated run. */
  dry: optional(is.options(dryOptions), { multiplier: 0 }),
  /** Sometimes excludes the top choices. */
  xtc: optional(is.options(xtcOptions), { probability: 0 }),
  /** Added to the logit of each token id; -Infinity bans the token. */
  logitBias: optional(readBiases, {}),
  /** A GBNF grammar, with a `root` rule, that the whole reply must match. */
  grammar: optional(readGrammar, ""),
};
export interface SamplingOptions extends Options<typeof samplingOptions> {}

export const generationOptions = {
  ...samplingOptions,
  maxTokens: optional(is.integer(1)),
  /** The reply ends before the first of these. */
  stop: optional(readStopStrings, []),
  /** The reply begins with this text, and the model goes on from it. */
  prefix: optional(readPrefix, ""),
  /** The most tokens of reasoning, after which the model is made to answer. */
  reasoningBudget: optional(is.integer(0)),
  /** Reports each token's log-probability, and that of this many likeliest alternatives (0 to 20). */
  logprobs: optional(is.integer(0, 20)),
  signal: optional(is.signal),
};
export interface GenerationOptions extends Options<typeof generationOptions> {}
export type GenerationSettings = Checked<typeof generationOptions>;

export function readGenerationOptions(options: GenerationOptions): GenerationSettings {
  return readOptions(generationOptions, options, "the reply options");
}

function readStopStrings(given: string | readonly string[], name: string): string[] {
  const stops = is.list(is.string(1024), 64)(typeof given === "string" ? [given] : given, name);
  if (stops.includes("")) throw invalid("some text", "a stop string", "");
  return stops;
}

function readBiases(biases: Readonly<Record<number, number>>, name: string): [token: number, bias: number][] {
  return Object.entries(expectObject(biases, name)).map(([token, bias]) => [
    is.integer(0)(Number(token), `a token id in ${name}`),
    is.number(-Infinity, 1e6)(bias, `a bias in ${name}`),
  ]);
}

/** A grammar takes quadratic time in the brackets that are open, and the reply's parser recurses into them. */
export function readPrefix(prefix: string, name: string): string {
  let depth = 0;
  for (const [piece] of isText(prefix, name).matchAll(/"[^"\\]*(?:\\.[^"\\]*)*"?|[[\]{}]/g)) {
    if (piece.length === 1) depth = "[{".includes(piece) ? depth + 1 : Math.max(0, depth - 1);
    if (depth > MAX_NESTING) throw invalid(`at most ${MAX_NESTING} open brackets`, name, prefix);
  }
  return prefix;
}

function readGrammar(grammar: string, name: string): string {
  return is
    .string(MAX_GRAMMAR_LENGTH)(grammar, name)
    .replace(/^\uFEFF/, "");
}
