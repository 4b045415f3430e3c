import { expectArray, expectObject } from "../core/checks";
import { KvchatError } from "../core/errors";
import { MAX_MESSAGES, type MessageInput } from "../core/messages";
import { flatName, readOpenAIMessages, textOf } from "./messages";

/** The fields that items of any type have, in requests and in saved files. */
export interface InputItem {
  type?: string;
  role?: string;
  content?: unknown;
  summary?: { text: string }[];
  call_id?: string;
  name?: string;
  namespace?: string;
  arguments?: unknown;
  input?: string;
  output?: unknown;
}

/** The Responses API splits a reply into items; this joins them into messages again. */
export function joinItems(input: string | readonly InputItem[]): MessageInput[] {
  const messages: {
    role?: string;
    content?: unknown;
    reasoning?: unknown;
    tool_call_id?: string;
    tool_calls?: object[];
  }[] = [];
  const reply = (): (typeof messages)[number] => {
    const last = messages.at(-1);
    const current = last?.role === "assistant" ? last : { role: "assistant", tool_calls: [] };
    if (current !== last) messages.push(current);
    return current;
  };
  const items: readonly InputItem[] = typeof input === "string" ? [{ role: "user", content: input }] : input;
  for (const item of expectArray(items, "input", MAX_MESSAGES)) {
    const {
      type = "message",
      role,
      content,
      summary = [],
      call_id: id,
      name = "",
      namespace,
    } = expectObject(item, "input");
    const isReply = type === "message" && role === "assistant";
    if (isReply && reply().content === undefined) reply().content = content;
    // Text between a call and its result belongs to the reply that made the call.
    else if (isReply && reply().tool_calls?.length) reply().content = [reply().content, content].flat();
    else if (type === "message") messages.push({ role, content, tool_calls: [] });
    else if (type === "reasoning") {
      const text = textOf(content ?? [], "a reasoning item") || summary.map((part) => part.text).join("\n");
      if (text) reply().reasoning = text;
    } else if (type === "function_call" || type === "custom_tool_call") {
      const text = type === "function_call" ? item.arguments : { input: item.input };
      reply().tool_calls?.push({ id, function: { name: flatName({ name, namespace }), arguments: text } });
    } else if (/^(function|custom_tool)_call_output$/.test(type))
      messages.push({ role: "tool", tool_call_id: id, content: item.output });
    else throw new KvchatError("UNSUPPORTED", `kvchat cannot read an input item of type "${type}"`);
  }
  return readOpenAIMessages(messages);
}
