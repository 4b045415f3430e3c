import type { ToolChoice, ToolDefinition } from "../core/calls";
import type { PromptRequest } from "../core/engine";
import { expectBoolean, expectInteger, expectOptions, invalid } from "../core/expect";
import type { GenerationOptions } from "../core/generation-options";
import { checkGenerationOptions, generationOptionNames } from "../core/generation-options";
import type { MessageInput } from "../core/messages";
import { type CompiledSchema, compileSchema, type Schema } from "./tools/schema";
import { checkToolChoice } from "./tools/tool";

export interface ReplyOptions<S extends Schema | undefined = undefined> extends GenerationOptions {
  /** The reply is JSON of this shape, and the result's `value` is its validated value. */
  schema?: S;
  /** False switches a thinking model's reasoning off. Default: the conversation's setting. */
  reasoning?: boolean;
  /** A call that is required is required of the first step only. Default `"auto"`. */
  toolChoice?: ToolChoice;
  /** The most times that the model runs in one turn of tool calls. Default 16. */
  maxSteps?: number;
}

export interface SendOptions<S extends Schema | undefined = undefined>
  extends ReplyOptions<S>,
    Pick<MessageInput, "pinned" | "metadata"> {}

export interface TurnOptions {
  generation: GenerationOptions;
  prompt: Pick<PromptRequest, "toolChoice" | "schema" | "reasoning">;
  schema: CompiledSchema | undefined;
  maxSteps: number;
}

export function readReplyOptions(
  options: ReplyOptions<Schema | undefined>,
  tools: readonly ToolDefinition[],
): TurnOptions {
  const known = [...generationOptionNames, "schema", "reasoning", "toolChoice", "maxSteps"] as const;
  const {
    schema: given,
    reasoning,
    toolChoice,
    maxSteps = 16,
    ...generation
  } = expectOptions(options, "the reply options", known);
  checkGenerationOptions(generation);
  if (given !== undefined && generation.grammar)
    throw invalid("either a schema or a grammar", "the reply options", options);
  checkToolChoice(toolChoice, tools, given !== undefined || Boolean(generation.grammar));
  const schema = given === undefined ? undefined : compileSchema(given, "schema");
  return {
    generation,
    prompt: {
      toolChoice,
      schema: schema?.json,
      ...(reasoning !== undefined && { reasoning: expectBoolean(reasoning, "reasoning") }),
    },
    schema,
    maxSteps: expectInteger(maxSteps, "maxSteps", 1, 1000),
  };
}
