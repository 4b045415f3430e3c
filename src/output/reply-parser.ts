import { isArgumentObject, newCallId, type ToolCall } from "../core/calls";
import type { OpenAIMessage } from "../core/openai-shape";
import { parseReply, type ReplyFormat } from "../llama/chat-template";

export type Delta = { text: string; reasoning: string };

/** llama.cpp's parsers start over each time, so each run is followed by this many times its cost in rest. */
const REST_FACTOR = 100;
/** A parse this cheap runs for every token. */
const NEGLIGIBLE_MS = 0.05;

/** Splits a reply into reasoning, text and tool calls with the template's parser, in a bounded share of the time. */
export class ReplyParser {
  #raw = "";
  readonly #released: Delta = { text: "", reasoning: "" };
  #restUntil = 0;

  constructor(private readonly format: ReplyFormat) {}

  /** Plain replies need no parser. */
  static isNeededFor({ structured, reasons, preserved }: ReplyFormat): boolean {
    return structured || reasons || preserved.length > 0;
  }

  push(piece: string): Delta | undefined {
    this.#raw += piece;
    const startedAt = performance.now();
    if (piece === "" || startedAt < this.#restUntil) return undefined;
    const message = parseReply(this.format, this.#raw, true);
    const cost = performance.now() - startedAt;
    this.#restUntil = cost < NEGLIGIBLE_MS ? 0 : startedAt + Math.min(cost, 5) * REST_FACTOR;
    return message && this.#release(message);
  }

  /** A reply that is not `complete` has no calls, since half of one must never run. */
  finish(complete: boolean): Delta & { toolCalls: ToolCall[] } {
    const whole = complete ? parseReply(this.format, this.#raw, false) : undefined;
    const message = whole ?? parseReply(this.format, this.#raw, true);
    const calls = (whole?.tool_calls ?? []).map(({ id, function: { name, arguments: text } }) => {
      return Object.freeze({ id: id || newCallId(), name, arguments: text || "{}" });
    });
    const usable = calls.every((call) => isArgumentObject(call.arguments));
    // What the parser cannot place is still the model's answer.
    const lost = complete && (!whole || !usable) && !message?.content;
    const delta = this.#release(lost || !message ? { ...message, role: "assistant", content: this.#raw } : message);
    return { ...delta, toolCalls: usable ? calls : [] };
  }

  /** What was released stands, even if a later parse would take it back. */
  #release({ content, reasoning_content }: OpenAIMessage): Delta {
    const extend = (part: keyof Delta, parsed: string): string => {
      const added = parsed.startsWith(this.#released[part]) ? parsed.slice(this.#released[part].length) : "";
      if (added) this.#released[part] = parsed;
      return added;
    };
    return { text: extend("text", content ?? ""), reasoning: extend("reasoning", reasoning_content ?? "") };
  }
}
