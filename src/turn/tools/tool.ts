import { expectToolName, type ToolCall, type ToolDefinition } from "../../core/calls";
import { expectArray, invalid, is, type Options, optional, readOptions } from "../../core/checks";
import { withoutBrokenKeywords } from "../../grammar/repairs";
import { compileSchema, type Schema, type ValueOf } from "./schema";

export interface ToolContext {
  /** Aborted with the turn. */
  signal: AbortSignal;
  call: ToolCall;
  /** The conversation's owner: whose data the handler may touch. */
  owner: string | undefined;
}

export type Handler<Args> = (args: Args, context: ToolContext) => unknown;

const toolOptions = {
  name: (name: string) => expectToolName(name),
  description: optional(is.string(2 ** 16), ""),
  parameters: optional((schema: Schema, name: string) => compileSchema(schema, name, withoutBrokenKeywords), {
    type: "object",
    properties: {},
  }),
  handler: optional(is.callback<Handler<never>>()),
};

export interface ToolOptions<S extends Schema> extends Options<typeof toolOptions> {
  /** Default: none. */
  parameters?: S;
  /** Its result, as JSON unless it is a string, goes back to the model; so does the message of its error. */
  handler?: Handler<ValueOf<S>>;
}

export interface Tool extends ToolDefinition {
  /** Absent when the application answers the calls itself. */
  readonly run?: (context: ToolContext) => Promise<unknown>;
}

export const MAX_TOOLS = 512;

/**
 * Defines a tool. Without a handler, its calls end the turn and wait for `chat.answer`.
 *
 * @example
 * const status = tool({ name: "status", parameters: z.object({ order: z.number() }), handler: ({ order }) => find(order) });
 */
export function tool<const S extends Schema>(options: ToolOptions<S>): Tool {
  const whose = `the tool ${options?.name}'s `;
  const { name, description, parameters, handler } = readOptions(toolOptions, options, "a tool", whose);
  const run: Tool["run"] =
    handler &&
    (async (context) => handler((await parameters.validate(JSON.parse(context.call.arguments))) as never, context));
  return Object.freeze({ name, description, parameters: parameters.json, ...(run && { run }) });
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
