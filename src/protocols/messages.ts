import { newCallId, type ToolChoice, type ToolDefinition } from "../core/calls";
import { expectArray, expectObject, invalid } from "../core/checks";
import { digest } from "../core/digest";
import { KvchatError } from "../core/errors";
import type { StopReason } from "../core/generation";
import type { JsonObject } from "../core/json";
import { type MessageInput, readMessageInput } from "../core/messages";
import { resultText } from "../turn/tools/run-calls";
import { MAX_TOOLS, type Tool, tool } from "../turn/tools/tool";
import { partOf } from "./attachments";

/** A message as files and clients really have them. */
interface LooseMessage {
  role?: unknown;
  content?: unknown;
  refusal?: unknown;
  reasoning?: unknown;
  reasoning_content?: unknown;
  function_call?: unknown;
  tool_call_id?: string | null;
  tool_calls?: { id?: string; custom?: unknown; function?: { name: string; arguments?: unknown } }[] | null;
}

const MAX_SCHEMAS_LENGTH = 2 ** 20;

export function readOpenAIMessages(
  messages: unknown,
  limit?: number,
  nameOf = (index: number): string => `message ${index + 1}`,
): MessageInput[] {
  return Array.from(expectArray(messages as LooseMessage[], "messages", limit), (message, index) => {
    const name = nameOf(index);
    const { role, content, refusal, function_call, tool_calls, tool_call_id, ...rest } = expectObject(message, name);
    if (function_call) throw invalid("tool_calls, not the older function_call,", name, function_call);
    const reasoning = rest.reasoning_content ?? rest.reasoning;
    const lowered = typeof role === "string" ? role.trim().toLowerCase() : role;
    const toolCalls = expectArray(tool_calls ?? [], "tool_calls").map((call) => {
      if (call?.custom) throw new KvchatError("UNSUPPORTED", `kvchat cannot read the custom tool call in ${name}`);
      const given = call?.function?.arguments ?? {};
      return { id: call?.id ?? newCallId(), name: call?.function?.name, arguments: resultText(given) };
    });
    const input = {
      role: lowered === "developer" ? "system" : lowered,
      content: Array.isArray(content) ? "" : (content ?? refusal ?? (lowered === "assistant" ? "" : undefined)),
      parts: Array.isArray(content) ? content.map((part) => partOf(part, name)) : undefined,
      reasoning: typeof reasoning === "string" ? reasoning : undefined,
      toolCalls,
      toolCallId: tool_call_id ?? undefined,
    };
    return readMessageInput(input as unknown as MessageInput, name);
  });
}

export function textOf(content: unknown, name: string): unknown {
  if (!Array.isArray(content)) return content;
  const parts = content.map((part) => partOf(part, name));
  if (parts.every((part) => part.type === "text")) return parts.map(({ text }) => text).join("\n");
  throw new KvchatError("UNSUPPORTED", `${name} may have only text`);
}

export function fromOpenAITools(tools: unknown): Tool[] {
  let length = 0;
  return expectArray((tools ?? []) as JsonObject[], "tools", MAX_TOOLS).map((entry) => {
    if (entry?.type !== "function")
      throw new KvchatError("UNSUPPORTED", `Only function tools are supported, not "${entry?.type}"`);
    // The Responses API has the function's fields at the top.
    const { name, description, parameters } = (entry.function ?? entry) as unknown as ToolDefinition;
    length += JSON.stringify(parameters ?? {}).length;
    if (length > MAX_SCHEMAS_LENGTH)
      throw invalid(`at most ${MAX_SCHEMAS_LENGTH} characters`, "all tools' parameters", length);
    return tool({ name, description, parameters });
  });
}

export function fromOpenAIToolChoice(choice: unknown): ToolChoice | undefined {
  if (typeof choice !== "object" || choice === null) return (choice ?? undefined) as ToolChoice | undefined;
  const { name, function: named } = choice as { name: string; function?: { name: string } };
  return { name: named?.name ?? name };
}

export function finishReasonOf(stopReason: StopReason): "stop" | "length" | "tool_calls" {
  if (stopReason === "toolCalls") return "tool_calls";
  return stopReason === "maxTokens" || stopReason === "contextFull" ? "length" : "stop";
}

/** A tool in a namespace, as one function. */
export function flatName({ name, namespace }: { name: string; namespace?: string }): string {
  const joined = namespace ? `${namespace}__${name}` : name;
  // Two names that are each within the limit may pass it together.
  return namespace && joined.length > 128 ? `${joined.slice(0, 96)}_${digest(joined).slice(0, 16)}` : joined;
}
