import type { PromptRequest } from "../engine/engine";
import type { JsonObject } from "../json";
import type { TemplateInput } from "../native/chat-template";
import { mark, markStart } from "./placeholders";

/** The mark at the first text that is not the system prompt's. */
export const HEAD_END = 0;
export const DRAFT_END = 1;
const FIRST_REPLY = 2;

export interface MarkedReply {
  id: number;
  text: string;
  tokens: readonly number[];
}

/** Escapes every text in a request, and marks the places that the builder must find in the rendering. */
export function writeTemplateInput(
  request: PromptRequest,
  hide: (text: string) => string,
): { input: TemplateInput; replies: MarkedReply[] } {
  const replies: MarkedReply[] = [];
  const messages: JsonObject[] =
    request.system === undefined ? [] : [{ role: "system", content: hide(request.system) }];
  let inHead = true;
  const add = (role: string, content: string): void => {
    const endsHead = inHead && role !== "system";
    if (endsHead) inHead = false;
    messages.push({ role, content: endsHead ? markStart(content, HEAD_END) : content });
  };

  for (const { role, content, tokenIds } of request.messages) {
    const text = content.trimStart();
    // Some templates refuse an empty reply, as an aborted one may be; its mark is enough for them.
    const marked = role === "assistant" && (tokenIds !== undefined || text === "");
    const id = FIRST_REPLY + replies.length;
    if (marked) replies.push({ id, text, tokens: text === "" ? [] : tokenIds! });
    add(role, marked ? markStart(hide(content), id) : hide(content));
  }
  if (request.draft !== undefined) add("user", hide(request.draft) + mark(DRAFT_END));
  return { input: { messages, time: request.time }, replies };
}
