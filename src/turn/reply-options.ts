import type { ToolChoice } from "../core/calls";
import { expectOneOf, invalid, is, type Options, optional, readOptions } from "../core/checks";
import type { PromptRequest } from "../core/engine";
import { type GenerationOptions, generationOptions } from "../core/generation-options";
import { templateOptions } from "../core/template-options";
import { type CompiledSchema, compileSchema, type Schema } from "./tools/schema";
import type { Tool } from "./tools/tool";

export const replyOptions = {
  ...generationOptions,
  ...templateOptions,
  /** `"required"` or a name forces a call in the turn's first step; later steps may answer. Default `"auto"`. */
  toolChoice: optional(readToolChoice),
  /** The most times that the model runs in one turn of tool calls. Default 16. */
  maxSteps: optional(is.integer(1, 1000), 16),
  schema: optional(compileSchema),
};

export interface ReplyOptions<S extends Schema | undefined = undefined>
  extends GenerationOptions,
    Options<typeof templateOptions>,
    Omit<Options<typeof replyOptions>, "schema"> {
  /** The reply is JSON of this shape, and the result's `value` is its validated value. */
  schema?: S;
}

export interface TurnOptions {
  /** As they were given, since a remote engine has defaults of its own. */
  generation: GenerationOptions;
  prompt: Pick<PromptRequest, "toolChoice" | "schema" | "reasoning" | "templateVariables">;
  schema: CompiledSchema | undefined;
  maxSteps: number;
}

export function readReplyOptions(options: ReplyOptions<Schema | undefined>, tools: readonly Tool[]): TurnOptions {
  const { schema, grammar, reasoning, templateVariables, toolChoice, maxSteps } = readOptions(
    replyOptions,
    options,
    "the reply options",
  );
  if (schema && grammar) throw invalid("either a schema or a grammar", "the reply options", options);
  if ((schema || grammar) && tools.length > 0 && toolChoice !== "none")
    throw invalid('"none", since a schema or grammar rules out calls,', "toolChoice", toolChoice);
  checkToolChoice(toolChoice, tools, "toolChoice");
  const given = Object.entries(options).filter(([name, value]) => name in generationOptions && value !== null);
  const prompt = {
    toolChoice,
    schema: schema?.json,
    ...(reasoning !== undefined && { reasoning }),
    ...(templateVariables && { templateVariables }),
  };
  return { generation: Object.fromEntries(given), prompt, schema, maxSteps };
}

function readToolChoice(choice: ToolChoice, name: string): ToolChoice {
  return typeof choice === "object" ? choice : expectOneOf(choice, name, ["auto", "required", "none"]);
}

export function checkToolChoice(choice: ToolChoice | undefined, tools: readonly Tool[], name: string): void {
  if (choice === undefined || choice === "auto" || choice === "none") return;
  if (tools.length === 0) throw invalid('"auto" or "none", since there are no tools,', name, choice);
  const names = tools.map((tool) => tool.name);
  if (choice !== "required") expectOneOf(choice.name, `the name in ${name}`, names);
}
