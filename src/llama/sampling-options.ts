import type { SamplerParameters } from "../../binding/addon";
import {
  expectArray,
  expectInteger,
  expectNumber,
  expectObject,
  expectOptions,
  expectString,
  invalid,
} from "../core/expect";
import type { SamplingOptions } from "../core/generation-options";

export const samplingOptionNames: readonly (keyof SamplingOptions)[] = [
  "temperature",
  "topK",
  "topP",
  "minP",
  "seed",
  "repeatPenalty",
  "frequencyPenalty",
  "presencePenalty",
  "penaltyWindow",
  "dry",
  "xtc",
  "logitBias",
  "grammar",
];

/** Dividing by less would overflow, and the choice is the likeliest token anyway. */
const GREEDY_BELOW = 1e-4;
/** llama.cpp reads the next seed up as "random". */
const MAX_SEED = 2 ** 32 - 2;
const MAX_GRAMMAR_LENGTH = 2 ** 16;
const MAX_GRAMMAR_DEPTH = 100;

export function readSamplingOptions(options: SamplingOptions): SamplerParameters {
  const dry = expectOptions(options.dry ?? { multiplier: 0 }, "dry", [
    "multiplier",
    "base",
    "allowedLength",
    "breakers",
  ]);
  const xtc = expectOptions(options.xtc ?? { probability: 0 }, "xtc", ["probability", "threshold"]);
  const temperature = expectNumber(options.temperature ?? 0.8, "temperature", 0, 100);
  const biases = Object.entries(expectObject(options.logitBias ?? {}, "logitBias"));
  return {
    temperature: temperature < GREEDY_BELOW ? 0 : temperature,
    topK: expectInteger(options.topK ?? 40, "topK", 0),
    topP: expectNumber(options.topP ?? 0.95, "topP", 0, 1),
    minP: expectNumber(options.minP ?? 0.05, "minP", 0, 1),
    seed: expectInteger(options.seed ?? Math.floor(Math.random() * MAX_SEED), "seed", 0, MAX_SEED),
    penaltyWindow: expectInteger(options.penaltyWindow ?? 64, "penaltyWindow", 0, 2 ** 20),
    repeatPenalty: expectNumber(options.repeatPenalty ?? 1, "repeatPenalty", 0.01, 100),
    frequencyPenalty: expectNumber(options.frequencyPenalty ?? 0, "frequencyPenalty", -100, 100),
    presencePenalty: expectNumber(options.presencePenalty ?? 0, "presencePenalty", -100, 100),
    dryMultiplier: expectNumber(dry.multiplier, "dry.multiplier", 0, 100),
    dryBase: expectNumber(dry.base ?? 1.75, "dry.base", 1, 100),
    dryAllowedLength: expectInteger(dry.allowedLength ?? 2, "dry.allowedLength", 1, 1000),
    dryBreakers: expectArray(dry.breakers ?? ["\n", ":", '"', "*"], "dry.breakers", 16).map((breaker) =>
      expectString(breaker, "a DRY breaker", 40),
    ),
    xtcProbability: expectNumber(xtc.probability, "xtc.probability", 0, 1),
    xtcThreshold: expectNumber(xtc.threshold ?? 0.1, "xtc.threshold", 0, 1),
    grammar: readGrammar(options.grammar ?? ""),
    reasoningBudget: -1,
    logitBias: biases.map(([token, bias]) => [
      expectInteger(Number(token), "a token id in logitBias", 0),
      expectNumber(bias, "a bias in logitBias", -Infinity, 1e6),
    ]),
  };
}

/** llama.cpp parses by recursion, so depth and length are bounded. */
function readGrammar(grammar: string): string {
  let depth = 0;
  const pieces = /"(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?|#.*|[()]/g;
  for (const [piece] of expectString(grammar, "grammar", MAX_GRAMMAR_LENGTH).matchAll(pieces)) {
    depth += piece === "(" ? 1 : piece === ")" ? -1 : 0;
    if (depth > MAX_GRAMMAR_DEPTH) throw invalid(`at most ${MAX_GRAMMAR_DEPTH} nested groups`, "grammar", grammar);
  }
  return grammar.replace(/^\uFEFF/, "");
}
