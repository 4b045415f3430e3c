import { expectBoolean, expectObject, expectOneOf, invalid, is, optional } from "../core/checks";
import { digest } from "../core/digest";
import type { JsonObject } from "../core/json";
import { isWithin } from "../core/json";
import type { Reasoning } from "../core/template-options";
import { EFFORTS } from "../core/template-options";
import type { CompletionRequest } from "../turn/whole-history/complete";
import { ApiError } from "./api-error";
import { fromOpenAIToolChoice, fromOpenAITools } from "./messages";

export type Body = Record<string, unknown>;

/** These cannot change a reply. */
const IGNORED = "model metadata service_tier prompt_cache_key prompt_cache_retention stream_options".split(" ");
const COMMON = `stream store temperature top_p top_k min_p tools tool_choice parallel_tool_calls user
  safety_identifier chat_template_kwargs`.split(/\s+/);

/** Leaves room for a schema as deep as may be, in its wrappers. */
const MAX_BODY_DEPTH = 128;

/** Drops nulls and values that only restate a default, and refuses by name whatever else is not known. */
export function readBody(given: unknown, known: readonly string[], defaults: Body): Body {
  if (!isWithin(given, MAX_BODY_DEPTH)) throw invalid(`at most ${MAX_BODY_DEPTH} levels`, "the request body", given);
  const entries = Object.entries(expectObject(given as Body, "the request body")).filter(([name, value]) => {
    if (value === null || (name in defaults && JSON.stringify(value) === JSON.stringify(defaults[name]))) return false;
    if ([IGNORED, COMMON, known].some((names) => names.includes(name))) return true;
    throw unsupported(name);
  });
  const body = Object.fromEntries(entries);
  for (const name of ["stream", "store", "parallel_tool_calls"]) expectBoolean(body[name] ?? false, name);
  return body;
}

export function unsupported(name: string): ApiError {
  return new ApiError(400, "unsupported_parameter", `kvchat does not support this value of "${name}"`, name);
}

/** The values are checked where they are used. */
export function commonOptions(body: Body): Omit<CompletionRequest, "messages"> {
  return {
    temperature: body.temperature as number,
    topP: body.top_p as number,
    topK: body.top_k as number,
    minP: body.min_p as number,
    tools: fromOpenAITools(body.tools),
    toolChoice: fromOpenAIToolChoice(body.tool_choice),
    templateVariables: body.chat_template_kwargs as JsonObject,
    parallelCalls: body.parallel_tool_calls as boolean,
  };
}

export function userOf({ user, safety_identifier }: Body): string | undefined {
  const names = [
    optional(is.string())(user as string, "user"),
    optional(is.string())(safety_identifier as string, "safety_identifier"),
  ];
  return names.some(Boolean) ? digest(JSON.stringify(names)) : undefined;
}

export function schemaOf(format: unknown, name: string): JsonObject | undefined {
  if (format === undefined) return undefined;
  const { type, schema, json_schema } = expectObject(format as Body, name);
  if (expectOneOf(type, `${name}.type`, ["text", "json_object", "json_schema"]) === "text") return undefined;
  if (type === "json_object" && !schema) return { type: "object" };
  return expectObject(((json_schema as Body | undefined)?.schema ?? schema) as JsonObject, `the schema in ${name}`);
}

export function reasoningOf(effort: unknown, name: string): Reasoning | undefined {
  if (effort === undefined || effort === null) return undefined;
  const level = expectOneOf(effort, name, ["none", ...EFFORTS]);
  return level !== "none" && level;
}
