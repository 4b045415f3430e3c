import type { ToolDefinition } from "../core/calls";
import type { PromptRequest } from "../core/engine";
import { breathe } from "../core/lifetime";
import type { PromptMessage } from "../core/messages";
import type { Renderer } from "./renderer";

/** Up to 8,192 characters that end before white space, if there is any. */
const SLICE = /.{1,8192}(?=\s|$)|.{1,8192}/gsu;
/** Few real texts have more characters to a token. */
const CHARACTERS_PER_TOKEN = 8;
/** The least that a template spends on a message or a call. */
const ITEM_TOKENS = 2;

/** Shares the event loop, and stops once past `limit`. A long text's count may be off by a token for each slice. */
export async function countPlain(renderer: Renderer, text: string, limit = Infinity): Promise<number> {
  let count = 0;
  for (const { 0: slice, index } of text.matchAll(SLICE)) {
    count += (await renderer.encodePlain(slice, index > 0)).length;
    if (count > limit) break;
    await breathe();
  }
  return count;
}

/**
 * A number of tokens that the request has at least, if it is plainly longer than the window; otherwise false.
 * Building such a prompt would hold up others for nothing. The counts are rough, so it must be over twice as long.
 */
export async function countIfHopeless(
  renderer: Renderer,
  request: PromptRequest,
  window: number,
): Promise<number | false> {
  const { system = "", draft = "", tools = [], messages } = request;
  const limit = 2 * window;
  const items = messages.reduce((sum, { toolCalls = [] }) => sum + 1 + toolCalls.length, 0);
  if (items * ITEM_TOKENS > window) return items * ITEM_TOKENS;
  const firstShown = renderer.showsPastReasoning ? 0 : messages.findLastIndex(({ role }) => role === "user");
  const texts = [
    system,
    draft,
    ...tools.map(textOfTool),
    ...messages.flatMap((message, index) => textsOf(message, index >= firstShown)),
  ];
  if (texts.reduce((sum, { length }) => sum + length, 0) <= limit * CHARACTERS_PER_TOKEN) return false;
  let count = 0;
  for (const text of texts) {
    count += await countPlain(renderer, text, limit - count);
    if (count > limit) return count;
    await breathe();
  }
  return false;
}

/** A tool is frozen, and may be measured many times a turn. */
const toolTexts = new WeakMap<ToolDefinition, string>();

function textOfTool(tool: ToolDefinition): string {
  const text = toolTexts.get(tool) ?? `${tool.description} ${JSON.stringify(tool.parameters)}`;
  toolTexts.set(tool, text);
  return text;
}

function textsOf({ content, reasoning = "", toolCalls = [] }: PromptMessage, withReasoning: boolean): string[] {
  return [content, withReasoning ? reasoning : "", ...toolCalls.map((call) => call.arguments)];
}
