import * as v from "valibot";
import { parseArguments, type ToolCall, type ToolChoice } from "../core/calls";
import { checkToolChoice } from "../turn/reply-options";
import { MAX_TOOLS } from "../turn/tools/tool";
import type { CompletionRequest } from "../turn/whole-history/complete";
import { byType, type Ignore, maybe, refused, unsupported } from "./body";
import { type Fields, flag, jsonObject } from "./fields";
import { flatName, fromOpenAITools } from "./messages";

const described = { name: v.string(), description: maybe(v.string()) };
/** Chat completions nest a function's fields, and the Responses API has them at the top. */
const flattened = <Output>(schema: v.GenericSchema<unknown, Output>): v.GenericSchema<unknown, Output> =>
  v.pipe(
    // Custom tools are served in the Responses API alone.
    v.looseObject({ custom: refused() }),
    v.transform((given) => ({ ...given, ...(given.function as object) }) as unknown),
    schema,
  );
const functionTool = v.object({ type: v.literal("function"), ...described, parameters: maybe(jsonObject) });
const customTool = v.object({
  type: v.literal("custom"),
  ...described,
  format: maybe(v.object({ definition: maybe(v.string()) })),
});
const namespace = v.object({
  type: v.literal("namespace"),
  ...described,
  tools: v.array(byType([functionTool, customTool])),
});
const named = { name: v.string(), namespace: maybe(v.string()) };
const namedChoices = [
  v.object({ type: v.literal("function"), ...named }),
  v.object({ type: v.literal("custom"), ...named }),
] as const;
const allowedTools = v.object({
  type: v.literal("allowed_tools"),
  mode: v.picklist(["auto", "required"]),
  tools: v.array(flattened(byType(namedChoices))),
});
const objectChoice = v.pipe(
  v.looseObject({}),
  v.transform((given) => ({ ...given, ...(given.allowed_tools as object) }) as unknown),
  flattened(byType([...namedChoices, allowedTools], "function")),
);

export const toolList = v.pipe(
  v.array(flattened(byType([functionTool, customTool, namespace]))),
  v.maxLength(MAX_TOOLS),
);

export const toolFields = {
  tools: maybe(toolList),
  tool_choice: maybe(
    v.lazy((given) => (typeof given === "string" ? v.picklist(["auto", "none", "required"]) : objectChoice)),
  ),
  parallel_tool_calls: flag,
};

/** A tool as its client knows it. A custom one takes free text, which the model writes as the argument `input`. */
export type ClientTool = { name: string; namespace?: string; isCustom: boolean };

const TEXT_INPUT = { type: "object", properties: { input: { type: "string" } }, required: ["input"] };

/** A request's tools as plain functions. Those that a provider would run, such as web search, are left out. */
export class OfferedTools {
  readonly options: Pick<CompletionRequest, "tools" | "toolChoice" | "parallelCalls">;
  readonly #byFlatName = new Map<string, ClientTool>();

  constructor({ tools = [], tool_choice: choice, parallel_tool_calls }: Fields<typeof toolFields>, ignore: Ignore) {
    const all = tools.flatMap((each): { tool: Exclude<typeof each, { type: "namespace" }>; namespace?: string }[] =>
      each.type === "namespace" ? each.tools.map((tool) => ({ tool, namespace: each.name })) : [{ tool: each }],
    );
    const isNarrowed = typeof choice === "object" && choice.type === "allowed_tools";
    const allowed = isNarrowed ? choice.tools.map((each) => (each.type === "other" ? "" : flatName(each))) : undefined;
    const functions = all.flatMap(({ tool, namespace }) => {
      if (tool.type === "other") ignore(`tools[].${tool.name}`);
      const name = flatName({ name: tool.name, namespace });
      if (tool.type === "other" || allowed?.includes(name) === false) return [];
      this.#byFlatName.set(name, { name: tool.name, namespace, isCustom: tool.type === "custom" });
      if (tool.type === "function") return { ...tool, name };
      const grammar = tool.format?.definition && `The input follows this grammar:\n${tool.format.definition}`;
      return {
        type: "function",
        name,
        description: [tool.description, grammar].filter(Boolean).join("\n\n"),
        parameters: TEXT_INPUT,
      };
    });
    const [offered, toolChoice] = [fromOpenAITools(functions), toolChoiceOf(choice)];
    checkToolChoice(toolChoice, offered, "tool_choice");
    this.options = {
      tools: offered,
      toolChoice,
      parallelCalls: parallel_tool_calls,
    };
  }

  clientToolOf({ name }: ToolCall): ClientTool {
    return this.#byFlatName.get(name) ?? { name, isCustom: false };
  }
}

export function customInputOf(call: ToolCall): string {
  return String(parseArguments(call.arguments)?.input ?? "");
}

function toolChoiceOf(choice: Fields<typeof toolFields>["tool_choice"]): ToolChoice | undefined {
  if (typeof choice !== "object") return choice;
  if (choice.type === "other") throw unsupported("tool_choice", `: it cannot run ${choice.name}`);
  return choice.type === "allowed_tools" ? choice.mode : { name: flatName(choice) };
}
