import { randomUUID } from "node:crypto";
import { expectArray, expectObject } from "../core/checks";
import type { ReplyEvent } from "../core/generation";
import type { JsonObject } from "../core/json";
import type { MessageInput } from "../core/messages";
import { MAX_MESSAGES } from "../core/messages";
import type { OpenAICall } from "../core/openai-shape";
import { readOpenAIMessages, textOf } from "./messages";
import { type Body, unsupported } from "./parameters";

/** The Responses API splits a reply into items; this joins them into messages again. */
export function readInputItems(input: unknown): MessageInput[] {
  const messages: (Body & { tool_calls?: OpenAICall[] })[] = [];
  const reply = (): (typeof messages)[number] => {
    const last = messages.at(-1);
    const current = last?.role === "assistant" ? last : { role: "assistant", tool_calls: [] };
    if (current !== last) messages.push(current);
    return current;
  };
  const items = typeof input === "string" ? [{ role: "user", content: input }] : (input as Body[]);
  for (const item of expectArray<Body>(items, "input", MAX_MESSAGES)) {
    const { type = "message", role, content, call_id: id, name, arguments: text, output } = expectObject(item, "input");
    if (type === "message" && role === "assistant" && reply().content === undefined) reply().content = content;
    else if (type === "message") messages.push({ role, content, tool_calls: [] });
    else if (type === "reasoning") reply().reasoning = textOf(content, "a reasoning item");
    else if (type === "function_call")
      reply().tool_calls?.push({ id, function: { name, arguments: text } } as OpenAICall);
    else if (type === "function_call_output") messages.push({ role: "tool", tool_call_id: id, content: output });
    else throw unsupported(`input[].type: ${type}`);
  }
  return readOpenAIMessages(messages);
}

const TEXT_EXTRAS = { annotations: [], logprobs: [] };
const KINDS = {
  text: { part: "output_text", item: { type: "message", role: "assistant" }, prefix: "msg", extras: TEXT_EXTRAS },
  reasoning: { part: "reasoning_text", item: { type: "reasoning", summary: [] }, prefix: "rs", extras: {} },
};

export function newId(prefix: string): string {
  return `${prefix}_${randomUUID().replaceAll("-", "")}`;
}

/** Builds a response's output items from a reply's events, announcing each step as the streaming API does. */
export class OutputItems {
  readonly items: JsonObject[] = [];
  #open: { type: keyof typeof KINDS; id: string; text: string } | undefined;

  constructor(private readonly announce: (type: string, fields: object) => void) {}

  add(event: ReplyEvent): void {
    if (this.#open?.type !== event.type) this.close();
    if (event.type === "text" || event.type === "reasoning") {
      this.#open ??= this.#start(event.type);
      this.#open.text += event.text;
      const fields = { ...this.#place(this.#open.id), delta: event.text, logprobs: [] };
      this.announce(`response.${KINDS[event.type].part}.delta`, fields);
      return;
    }
    const { id: call_id, name, arguments: text } = event.call;
    const item = { type: "function_call", id: newId("fc"), call_id, name };
    const place = { item_id: item.id, output_index: this.items.length };
    this.#announceItem("added", { ...item, arguments: "", status: "in_progress" });
    this.announce("response.function_call_arguments.delta", { ...place, delta: text });
    this.announce("response.function_call_arguments.done", { ...place, name, arguments: text });
    this.#finish({ ...item, arguments: text });
  }

  close(): void {
    if (this.#open === undefined) return;
    const { type, id, text } = this.#open;
    const { item, part: partType, extras } = KINDS[type];
    const part = { type: partType, text, ...extras };
    this.#open = undefined;
    this.announce(`response.${partType}.done`, { ...this.#place(id), text, logprobs: [] });
    this.announce("response.content_part.done", { ...this.#place(id), part });
    this.#finish({ ...item, id, content: [part] });
  }

  #start(type: keyof typeof KINDS): { type: keyof typeof KINDS; id: string; text: string } {
    const { item, part, prefix, extras } = KINDS[type];
    const id = newId(prefix);
    this.#announceItem("added", { ...item, id, content: [], status: "in_progress" });
    this.announce("response.content_part.added", { ...this.#place(id), part: { type: part, text: "", ...extras } });
    return { type, id, text: "" };
  }

  #finish(item: JsonObject): void {
    this.#announceItem("done", { ...item, status: "completed" });
    this.items.push({ ...item, status: "completed" });
  }

  #announceItem(stage: string, item: JsonObject): void {
    this.announce(`response.output_item.${stage}`, { output_index: this.items.length, item });
  }

  #place(id: string): JsonObject {
    return { item_id: id, output_index: this.items.length, content_index: 0 };
  }
}
