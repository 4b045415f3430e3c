import { readSamplingOptions, samplingOptionNames } from "../llama/sampling-options";
import { expectArray, expectInteger, expectSignal, expectString, invalid } from "./expect";
import { MAX_MESSAGE_LENGTH } from "./messages";

export interface SamplingOptions {
  /** 0 always picks the likeliest token. Default 0.8. */
  temperature?: number;
  /** 0 keeps every token. Default 40. */
  topK?: number;
  /** Default 0.95. */
  topP?: number;
  /** Default 0.05. */
  minP?: number;
  /** Default: random. */
  seed?: number;
  /** Default 1, which is off. */
  repeatPenalty?: number;
  frequencyPenalty?: number;
  presencePenalty?: number;
  /** How many recent tokens the penalties and DRY look at. Default 64. */
  penaltyWindow?: number;
  /** Penalises tokens that would extend a repeated run. */
  dry?: { multiplier: number; base?: number; allowedLength?: number; breakers?: readonly string[] };
  /** Sometimes excludes the top choices. */
  xtc?: { probability: number; threshold?: number };
  /** Added to the logit of each token id; -Infinity bans the token. */
  logitBias?: Readonly<Record<number, number>>;
  /** A GBNF grammar, with a `root` rule, that the whole reply must match. */
  grammar?: string;
}

export interface GenerationOptions extends SamplingOptions {
  maxTokens?: number;
  /** The reply ends before the first of these. */
  stop?: string | readonly string[];
  /** The reply begins with this text, and the model goes on from it. */
  prefix?: string;
  /** The most tokens of reasoning, after which the model is made to answer. */
  reasoningBudget?: number;
  /** Reports each token's log-probability, and that of this many likeliest alternatives (0 to 20). */
  logprobs?: number;
  signal?: AbortSignal;
}

export const generationOptionNames: readonly (keyof GenerationOptions)[] = [
  ...samplingOptionNames,
  "maxTokens",
  "stop",
  "prefix",
  "reasoningBudget",
  "logprobs",
  "signal",
];

export function checkGenerationOptions(options: GenerationOptions): void {
  readSamplingOptions(options);
  expectInteger(options.maxTokens ?? 1, "maxTokens", 1);
  expectString(options.prefix ?? "", "prefix", MAX_MESSAGE_LENGTH);
  expectInteger(options.reasoningBudget ?? 0, "reasoningBudget", 0);
  expectInteger(options.logprobs ?? 0, "logprobs", 0, 20);
  expectSignal(options.signal);
  for (const stop of expectArray(stopStringsOf(options), "stop", 64)) {
    if (expectString(stop, "a stop string", 1024) === "") throw invalid("some text", "a stop string", stop);
  }
}

export function stopStringsOf({ stop = [] }: GenerationOptions): readonly string[] {
  return typeof stop === "string" ? [stop] : stop;
}
