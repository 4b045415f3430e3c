import { expectArray, expectInteger, expectSignal, expectString, invalid } from "../expect";
import { readSamplingOptions, samplingOptionNames } from "../native/sampling-options";
import type { GenerationOptions } from "./engine";

/** Four times the text of a million-token window. */
export const MAX_MESSAGE_LENGTH: number = 2 ** 24;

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
