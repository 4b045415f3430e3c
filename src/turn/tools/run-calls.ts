import { MAX_TEXT_LENGTH } from "../../core/checks";
import type { Emit } from "../../core/generation";
import { mediaTypeOf } from "../../core/images";
import type { MessageInput } from "../../core/messages";
import { type Part, readParts } from "../../core/parts";
import { untilAborted } from "../../core/signals";
import type { Tool, ToolContext } from "./tool";

export function resultText(result: unknown): string {
  return typeof result === "string" ? result : (JSON.stringify(result) ?? "null");
}

/** A list of text and image parts is shown as such. Anything else is text. */
export function resultFields(result: unknown): { content: string; parts?: readonly Part[] } {
  const list = Array.isArray(result) ? result : [];
  const isImage = (part: { type?: unknown; data?: unknown } | null): boolean =>
    part?.type === "image" && (part.data instanceof Uint8Array || mediaTypeOf(part.data) !== undefined);
  const isParts = list.some(isImage) && list.every((part) => isImage(part) || part?.type === "text");
  return isParts ? readParts(list, "the result") : { content: resultText(result) };
}

export function tooLongNotice(size: string): string {
  return `Error: The result has ${size}, too many to show`;
}

/** The result of a call, or nothing if the application must give it. Errors and aborts are results too. */
export async function runCall(tools: readonly Tool[], context: ToolContext, emit: Emit): Promise<MessageInput | []> {
  const { call, signal } = context;
  const tool = tools.find(({ name }) => name === call.name);
  if (tool && !tool.run) return [];
  const attempt = async (): Promise<ReturnType<typeof resultFields>> => {
    if (!tool?.run) throw new Error(`There is no tool named ${call.name}`);
    return resultFields(await tool.run(context));
  };
  const describe = (error: Error): unknown => (signal.aborted ? "The call was aborted" : (error?.message ?? error));
  const { parts, ...outcome } = await untilAborted(signal, attempt).then(
    (fields) => ({ ...fields, isError: false }),
    (error) => ({ content: `Error: ${String(describe(error))}`, parts: undefined, isError: true }),
  );
  if (outcome.content.length > MAX_TEXT_LENGTH)
    Object.assign(outcome, { content: tooLongNotice(`${outcome.content.length} characters`), isError: true });
  emit({ type: "toolResult", call, ...outcome });
  return { role: "tool", toolCallId: call.id, content: outcome.content, ...(parts && !outcome.isError && { parts }) };
}
