import * as v from "valibot";
import type { ToolChoice } from "../core/calls";
import { generationOptions } from "../core/generation-options";
import { MAX_MESSAGES, type MessageInput } from "../core/messages";
import { checkToolChoice } from "../turn/reply-options";
import { MAX_TOOLS } from "../turn/tools/tool";
import type { CompletionRequest } from "../turn/whole-history/complete";
import { ApiError } from "./api-error";
import { byType, type Ignore, like, maybe, type Other, readBody, refused, textOr, unsupported } from "./body";
import {
  effort,
  type Fields,
  flag,
  jsonObject,
  replyFormat,
  samplingFields,
  samplingOf,
  tokenLimit,
  userOf,
} from "./fields";
import { fromOpenAITools, readOpenAIMessages, textOf } from "./messages";

const fromText = (text: string): object => ({ type: "text", text });
const textBlock = v.object({ type: v.literal("text"), text: v.string() });
const documentBlock = v.object({
  type: v.literal("document"),
  source: v.object({ type: v.string(), data: maybe(v.string()) }),
  title: maybe(v.string()),
  context: maybe(v.string()),
});
const imageBlock = v.object({ type: v.literal("image"), source: v.looseObject({}) });
const plainBlocks = textOr(byType([textBlock, documentBlock, imageBlock]), fromText);
const block = byType([
  textBlock,
  documentBlock,
  imageBlock,
  v.object({ type: v.literal("thinking"), thinking: v.string() }),
  v.object({ type: v.literal("tool_use"), id: v.string(), name: v.string(), input: jsonObject }),
  v.object({
    type: v.literal("tool_result"),
    tool_use_id: v.string(),
    content: maybe(plainBlocks),
    is_error: flag,
    status: maybe(v.string()),
  }),
]);
const message = v.object({ role: v.picklist(["user", "assistant", "system"]), content: textOr(block, fromText) });
const customTool = v.object({
  type: v.literal("custom"),
  name: v.string(),
  description: maybe(v.string()),
  input_schema: maybe(jsonObject),
});

const fields = {
  ...samplingFields,
  system: maybe(plainBlocks),
  messages: v.pipe(v.array(message), v.maxLength(MAX_MESSAGES)),
  max_tokens: v.optional(v.lazy((given) => (given === 0 ? v.literal(0) : tokenLimit))),
  stop_sequences: like(generationOptions.stop),
  tools: maybe(v.pipe(v.array(byType([customTool], "custom")), v.maxLength(MAX_TOOLS))),
  tool_choice: maybe(
    v.object({
      type: v.picklist(["auto", "any", "tool", "none"]),
      name: maybe(v.string()),
      disable_parallel_tool_use: flag,
    }),
  ),
  thinking: maybe(v.object({ type: v.string(), budget_tokens: like(generationOptions.reasoningBudget) })),
  output_config: maybe(v.object({ effort, format: replyFormat })),
  output_format: replyFormat,
  thread: maybe(v.object({ type: v.string() })),
  compaction: refused(),
  metadata: maybe(v.object({ user_id: maybe(v.string()) })),
};

/** One agent opens its system prompt with this line, which differs in every request. It is meant for a bill, not the model. */
const BILLING_HEADER = /^x-anthropic-billing-header:[^\n]*\n*/;
/** Blocks that the model would have to see to answer well. Other unknown ones are traces of tools that a provider ran. */
const UNREADABLE = /^(document|search_result|container_upload|compaction|tool_addition|tool_removal)$/;

export function readMessagesRequest(
  given: unknown,
  ignore: Ignore,
): { request: CompletionRequest; isStreamed: boolean; onlyWarms: boolean; user?: string } {
  const body = readBody(fields, given, ignore);
  // Told this, the SDK sends the whole history instead, which is as warm and leaves nothing to store.
  if (body.thread?.type === "continue")
    throw new ApiError(404, "thread_not_found", "kvchat keeps no threads. Send the whole history.");
  const { thinking, tool_choice: choice, output_config: output } = body;
  const system = partsOf(body.system ?? [], "system", ignore)
    .map((part) => String(textOf([part], "system")).replace(BILLING_HEADER, ""))
    .filter(Boolean);
  const functions = (body.tools ?? []).flatMap((tool) => {
    if (tool.type === "custom") return { ...tool, type: "function", parameters: tool.input_schema };
    ignore(`tools[].${tool.name}`);
    return [];
  });
  const thinks = thinking !== undefined && thinking.type !== "disabled";
  const [tools, toolChoice] = [fromOpenAITools(functions), toolChoiceOf(choice)];
  checkToolChoice(toolChoice, tools, "tool_choice");
  // This is how Anthropic's clients fill the cache ahead of time.
  const onlyWarms = body.max_tokens === 0;
  const request = {
    ...samplingOf(body),
    messages: [
      ...(system.length > 0 ? [{ role: "system" as const, content: system.join("\n\n") }] : []),
      ...messagesOf(body.messages, ignore),
    ],
    maxTokens: onlyWarms ? 1 : body.max_tokens,
    stop: body.stop_sequences,
    tools,
    toolChoice,
    parallelCalls: choice?.disable_parallel_tool_use ? false : undefined,
    reasoning: thinks && (output?.effort ?? true),
    reasoningBudget: thinks ? thinking.budget_tokens : undefined,
    schema: output?.format ?? body.output_format,
  };
  return { request, isStreamed: body.stream ?? false, onlyWarms, user: userOf({ user: body.metadata?.user_id }) };
}

function messagesOf(messages: Fields<typeof fields>["messages"], ignore: Ignore): MessageInput[] {
  const shaped = messages.flatMap(({ role, content: blocks }, index) => {
    const name = `messages[${index}].content`;
    const results = blocks
      .filter((each) => each.type === "tool_result")
      .map(({ tool_use_id, content = [], is_error, status }) => {
        const [first = "", ...rest] = partsOf(content, name, ignore);
        const failure = typeof first === "string" ? [`Error: ${first}`] : ["Error:", first];
        return {
          role: "tool",
          tool_call_id: tool_use_id,
          content: is_error || status === "failed" ? [...failure, ...rest] : [first, ...rest],
        };
      });
    const parts = partsOf(
      blocks.filter(
        (each) => each.type === "text" || each.type === "document" || each.type === "image" || each.type === "other",
      ),
      name,
      ignore,
    );
    const own = {
      role,
      // A reply is split only around its calls, while a user's blocks are paragraphs.
      content: parts.every((part) => typeof part === "string") ? parts.join(role === "assistant" ? "" : "\n\n") : parts,
      reasoning: blocks.map((each) => (each.type === "thinking" ? each.thinking : "")).join("") || undefined,
      tool_calls: blocks
        .filter((each) => each.type === "tool_use")
        .map(({ id, name, input }) => ({ id, function: { name, arguments: input } })),
    };
    return results.length > 0 && parts.length === 0 ? results : [...results, own];
  });
  return readOpenAIMessages(shaped);
}

/** Texts, and images as they came. */
function partsOf(
  blocks: readonly (v.InferOutput<typeof textBlock | typeof documentBlock | typeof imageBlock> | Other)[],
  name: string,
  ignore: Ignore,
): (string | object)[] {
  return blocks.flatMap((each) => {
    if (each.type === "image") return each;
    if (each.type === "text") return each.text;
    if (each.type === "document" && each.source.type === "text")
      return [each.title, each.context, each.source.data].filter(Boolean).join("\n");
    const type = each.type === "other" ? each.name : each.type;
    if (UNREADABLE.test(type))
      throw unsupported(name, `: it takes only text and images, and this has a block of type ${type}`);
    ignore(`content[].${type}`);
    return [];
  });
}

function toolChoiceOf(choice: Fields<typeof fields>["tool_choice"]): ToolChoice | undefined {
  if (choice?.type === "tool") return { name: choice.name ?? "" };
  return choice?.type === "any" ? "required" : choice?.type;
}
