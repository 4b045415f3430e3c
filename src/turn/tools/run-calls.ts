import type { ReplyEvent } from "../../core/generation";
import { defer, onAbort } from "../../core/lifetime";
import type { MessageInput } from "../../core/messages";
import type { Tool, ToolContext } from "./tool";

export function resultText(result: unknown): string {
  return typeof result === "string" ? result : (JSON.stringify(result) ?? "null");
}

/** The result of a call, or undefined if the application must give it. Errors and aborts are results too. */
export async function runCall(
  tools: readonly Tool[],
  context: ToolContext,
  emit: (event: ReplyEvent) => void,
): Promise<MessageInput | undefined> {
  const { call, signal } = context;
  const tool = tools.find(({ name }) => name === call.name);
  if (tool && !tool.run) return undefined;
  // A handler that ignores its signal must not hold up the abort.
  const aborted = defer<never>();
  const stopListening = onAbort(signal, () => aborted.reject(new Error("The call was aborted")));
  const attempt = async (): Promise<string> => {
    if (!tool?.run) throw new Error(`There is no tool named ${call.name}`);
    return signal.aborted ? aborted.promise : resultText(await tool.run(context));
  };
  const outcome = await Promise.race([aborted.promise, attempt()]).then(
    (content) => ({ content, isError: false }),
    (error) => ({ content: `Error: ${error?.message ?? error}`, isError: true }),
  );
  stopListening();
  emit({ type: "toolResult", call, ...outcome });
  return { role: "tool", toolCallId: call.id, content: outcome.content };
}
