import type { ToolCall, ToolChoice, ToolDefinition } from "../../core/calls";
import { expectToolName } from "../../core/calls";
import { expectArray, expectFunction, expectOneOf, expectOptions, expectString, invalid } from "../../core/expect";
import { compileSchema, type Schema, type ValueOf } from "./schema";

export interface ToolContext {
  /** Aborted with the turn. */
  signal: AbortSignal;
  call: ToolCall;
  /** The conversation's owner: whose data the handler may touch. */
  owner: string | undefined;
}

export interface ToolOptions<S extends Schema> {
  name: string;
  description?: string;
  /** Default: none. */
  parameters?: S;
  /** Its result, as JSON unless it is a string, goes back to the model; so does the message of its error. */
  handler?: (args: ValueOf<S>, context: ToolContext) => unknown;
}

export interface Tool extends ToolDefinition {
  /** Absent when the application answers the calls itself. */
  readonly run?: (context: ToolContext) => Promise<unknown>;
}

const MAX_TOOLS = 512;

/**
 * Defines a tool. Without a handler, its calls end the turn and wait for `chat.answer`.
 *
 * @example
 * const status = tool({ name: "status", parameters: z.object({ order: z.number() }), handler: ({ order }) => find(order) });
 */
export function tool<const S extends Schema>(options: ToolOptions<S>): Tool {
  const known = ["name", "description", "parameters", "handler"] as const;
  const { name, description = "", parameters, handler } = expectOptions(options, "a tool", known);
  const schema = compileSchema(parameters ?? { type: "object", properties: {} }, `the parameters of ${name}`);
  const run = async (context: ToolContext): Promise<unknown> =>
    handler!((await schema.validate(JSON.parse(context.call.arguments))) as ValueOf<S>, context);
  return Object.freeze({
    name: expectToolName(name),
    description: expectString(description, "a tool's description", 2 ** 16),
    parameters: schema.json,
    ...(handler !== undefined && expectFunction(handler, "handler") && { run }),
  });
}

export function readTools(tools: readonly Tool[]): readonly Tool[] {
  const names = new Set<string>();
  for (const each of expectArray(tools, "tools", MAX_TOOLS)) {
    if (typeof each?.description !== "string" || !Object.isFrozen(each))
      throw invalid("the result of tool()", "a tool", each);
    if (names.has(each.name)) throw invalid("different names", "the tools", each.name);
    names.add(each.name);
  }
  return [...tools];
}

/** `constrained`: the reply has a schema or grammar, which leaves no room for a call. */
export function checkToolChoice(
  choice: ToolChoice | undefined,
  tools: readonly ToolDefinition[],
  constrained: boolean,
): void {
  if (choice === "none") return;
  if (constrained && tools.length > 0)
    throw invalid('"none", since a schema or grammar rules out calls,', "toolChoice", choice);
  if (choice === undefined || choice === "auto") return;
  if (tools.length === 0) throw invalid('"auto" or "none", since there are no tools,', "toolChoice", choice);
  const names = tools.map(({ name }) => name);
  if (typeof choice === "object") expectOneOf(choice?.name, "the name in toolChoice", names);
  else expectOneOf(choice, "toolChoice", ["auto", "required", "none"]);
}
