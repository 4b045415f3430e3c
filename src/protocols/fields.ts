// The fields that several endpoints have in common.
import * as v from "valibot";
import { is } from "../core/checks";
import { digest } from "../core/digest";
import { type GenerationOptions, generationOptions } from "../core/generation-options";
import type { JsonObject } from "../core/json";
import { EFFORTS, type Reasoning, templateOptions } from "../core/template-options";
import { HERE, like, maybe } from "./body";

export type Fields<Entries extends v.ObjectEntries> = v.InferOutput<v.ObjectSchema<Entries, undefined>>;

/** llama-server's clients send -1 for "no limit". */
const orUnset = (value: unknown): unknown => (value === -1 ? undefined : value);

export const flag = maybe(v.boolean());
export const jsonObject = v.custom<JsonObject>(
  (given) => v.is(v.looseObject({}), given) && !Array.isArray(given),
  "Invalid object",
);
export const tokenLimit = like(generationOptions.maxTokens, orUnset);
export const templateVariables = like(templateOptions.templateVariables);
export const effort = maybe(
  v.pipe(
    v.picklist(["none", ...EFFORTS]),
    v.transform((level): Reasoning => level !== "none" && level),
  ),
);

export const samplingFields = {
  /** There is one model, whatever it is called. */
  model: v.optional(v.unknown()),
  stream: flag,
  temperature: like(generationOptions.temperature),
  top_p: like(generationOptions.topP),
  top_k: like(generationOptions.topK, (value) => (value === -1 ? 0 : value)),
  min_p: like(generationOptions.minP),
};

const userId = maybe(v.pipe(v.union([v.string(), v.number()]), v.transform(String)));
export const userFields = { user: userId, safety_identifier: userId };

/** Of chat completions and plain ones. */
export const completionFields = {
  ...samplingFields,
  ...userFields,
  n: like(is.integer(1, 128)),
  max_tokens: tokenLimit,
  stop: like(generationOptions.stop),
  // OpenAI takes any 64-bit integer.
  seed: like(generationOptions.seed, (seed) =>
    seed !== -1 && Number.isInteger(seed) ? Math.abs(seed as number) % 2 ** 31 : orUnset(seed),
  ),
  frequency_penalty: like(generationOptions.frequencyPenalty),
  presence_penalty: like(generationOptions.presencePenalty),
  repeat_penalty: like(generationOptions.repeatPenalty),
  logit_bias: like(generationOptions.logitBias),
  grammar: like(generationOptions.grammar),
  stream_options: maybe(v.object({ include_usage: flag })),
};

/** Gives the reply's schema, if there is one. */
export const replyFormat = maybe(
  v.pipe(
    v.object({
      type: v.picklist(["text", "json_object", "json_schema"]),
      schema: maybe(jsonObject),
      json_schema: maybe(v.object({ schema: maybe(jsonObject) })),
    }),
    v.check(
      ({ type, schema, json_schema }) => type !== "json_schema" || (json_schema?.schema ?? schema) !== undefined,
      `${HERE} is of type json_schema, but has no schema`,
    ),
    v.transform(({ type, schema, json_schema }) =>
      type === "text" ? undefined : (json_schema?.schema ?? schema ?? { type: "object" }),
    ),
  ),
);

export function samplingOf(body: Fields<typeof samplingFields>): GenerationOptions {
  return { temperature: body.temperature, topP: body.top_p, topK: body.top_k, minP: body.min_p };
}

/** One for each of `n` replies. With the same seed they would all be alike. */
export function choicesOf(body: Fields<typeof completionFields>): GenerationOptions[] {
  return Array.from({ length: body.n ?? 1 }, (_, index) => ({
    ...samplingOf(body),
    maxTokens: body.max_tokens,
    stop: body.stop,
    seed: body.seed === undefined ? undefined : body.seed + index,
    frequencyPenalty: body.frequency_penalty,
    presencePenalty: body.presence_penalty,
    repeatPenalty: body.repeat_penalty,
    logitBias: body.logit_bias,
    grammar: body.grammar,
  }));
}

export function userOf({ user, safety_identifier }: Partial<Fields<typeof userFields>>): string | undefined {
  return user || safety_identifier ? digest(JSON.stringify([user, safety_identifier])) : undefined;
}
