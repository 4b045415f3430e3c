import { MAX_TEXT_LENGTH } from "../../core/checks";
import type { Emit } from "../../core/generation";
import type { MessageInput } from "../../core/messages";
import { untilAborted } from "../../core/signals";
import type { Tool, ToolContext } from "./tool";

export function resultText(result: unknown): string {
  return typeof result === "string" ? result : (JSON.stringify(result) ?? "null");
}

export function tooLongNotice(size: string): string {
  return `Error: The result has ${size}, too many to show`;
}

/** The result of a call, or nothing if the application must give it. Errors and aborts are results too. */
export async function runCall(tools: readonly Tool[], context: ToolContext, emit: Emit): Promise<MessageInput | []> {
  const { call, signal } = context;
  const tool = tools.find(({ name }) => name === call.name);
  if (tool && !tool.run) return [];
  const attempt = async (): Promise<string> => {
    if (!tool?.run) throw new Error(`There is no tool named ${call.name}`);
    return resultText(await tool.run(context));
  };
  const describe = (error: Error): unknown => (signal.aborted ? "The call was aborted" : (error?.message ?? error));
  const outcome = await untilAborted(signal, attempt).then(
    (content) => ({ content, isError: false }),
    (error) => ({ content: `Error: ${String(describe(error))}`, isError: true }),
  );
  if (outcome.content.length > MAX_TEXT_LENGTH)
    Object.assign(outcome, { content: tooLongNotice(`${outcome.content.length} characters`), isError: true });
  emit({ type: "toolResult", call, ...outcome });
  return { role: "tool", toolCallId: call.id, content: outcome.content };
}
