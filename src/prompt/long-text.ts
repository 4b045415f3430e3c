import type { PromptRequest } from "../core/engine";
import { breather } from "../core/lifetime";
import type { Renderer } from "./renderer";

/** Up to 8,192 characters that end before white space, if there is any. */
const SLICE = /.{1,8192}(?=\s|$)|.{1,8192}/gsu;
/** Few real texts have more characters to a token. */
const CHARACTERS_PER_TOKEN = 8;

/** Shares the event loop. A long text's count may be off by a token for each slice. */
export async function countPlain(renderer: Renderer, text: string): Promise<number> {
  const breathe = breather();
  let count = 0;
  for (const { 0: slice, index } of text.matchAll(SLICE)) {
    count += (await renderer.encodePlain(slice, index > 0)).length;
    await breathe();
  }
  return count;
}

/**
 * The tokens of a request's texts, if they alone are more than `limit`; building such a prompt would hold
 * the event loop for nothing. Replies are left out, since a template may shorten them.
 */
export async function countIfOver(renderer: Renderer, request: PromptRequest, limit: number): Promise<number | false> {
  const asked = request.messages.filter(({ role }) => role !== "assistant");
  const texts: { content?: string; tokens?: number }[] = [
    ...asked,
    { content: request.system },
    { content: request.draft },
  ];
  if (texts.reduce((sum, { content = "" }) => sum + content.length, 0) <= limit * CHARACTERS_PER_TOKEN) return false;
  let count = 0;
  for (const { content = "", tokens } of texts) count += tokens ?? (await countPlain(renderer, content));
  return count > limit ? count : false;
}
