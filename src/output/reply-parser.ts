import { isArgumentObject, newCallId, type ToolCall } from "../core/calls";
import type { CallDelta } from "../core/generation";
import type { ParsedReply } from "../llama/chat-template";
import { parseReply, type ReplyFormat } from "../llama/chat-template";

export type Delta = { text: string; reasoning: string; calls?: CallDelta[] };

/** llama.cpp's parsers start over each time, so each run is followed by this many times its cost in rest. */
const REST_FACTOR = 100;
/** A parse this cheap runs for every token. */
const NEGLIGIBLE_MS = 0.05;

/** Splits a reply into reasoning, text and tool calls with the template's parser, in a bounded share of the time. */
export class ReplyParser {
  #raw = "";
  readonly #released = { text: "", reasoning: "" };
  readonly #calls: { id: string; name: string; arguments: string }[] = [];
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
    const message = this.#parse(this.#raw, true);
    const cost = performance.now() - startedAt;
    this.#restUntil = cost < NEGLIGIBLE_MS ? 0 : startedAt + Math.min(cost, 5) * REST_FACTOR;
    return message && this.#release(message);
  }

  /** A reply that is not `complete` has no calls, since half of one must never run. */
  finish(complete: boolean): Delta & { toolCalls: ToolCall[] } {
    const whole = complete ? this.#parseWhole() : undefined;
    const message = whole ?? this.#parse(this.#raw, true);
    const found = (whole?.tool_calls ?? []).map(({ function: call }) => ({
      ...call,
      arguments: call.arguments || "{}",
    }));
    const usable = found.every((call) => isArgumentObject(call.arguments));
    // What the parser cannot place is still the model's answer.
    const lost = complete && (!whole || !usable) && !message?.content;
    const delta = this.#release(
      lost || !message ? { ...message, role: "assistant", content: this.#raw } : message,
      complete,
    );
    const toolCalls = found.map(({ name, arguments: text }, index) =>
      Object.freeze({ id: this.#calls[index]?.id ?? newCallId(), name, arguments: text }),
    );
    return { ...delta, toolCalls: usable ? toolCalls : [] };
  }

  /** Calls in the generic format are text to the template's own parser. */
  #parse(text: string, isPartial: boolean): ParsedReply | undefined {
    const message = parseReply(this.format, text, isPartial);
    const { genericCalls } = this.format;
    if (!message || !genericCalls) return message;
    const withCalls = parseReply(genericCalls, message.content ?? "", isPartial);
    return withCalls && { ...withCalls, reasoning_content: message.reasoning_content };
  }

  /** A model may write a whole call without closing its reasoning first. */
  #parseWhole(): ParsedReply | undefined {
    const { thinkingEnd } = this.format;
    const [callOpening] = /^.[^\s<[{]*/.exec(this.format.callOpening ?? "") ?? [];
    const whole = this.#parse(this.#raw, false);
    if (whole?.content || whole?.tool_calls?.length || !callOpening || this.#raw.includes(thinkingEnd)) return whole;
    const closedAt = (at: number): ParsedReply | undefined =>
      at < 0 ? undefined : this.#parse(this.#raw.slice(0, at) + thinkingEnd + this.#raw.slice(at), false);
    const closed = [this.#raw.indexOf(callOpening), this.#raw.lastIndexOf(callOpening)].map(closedAt);
    return closed.find((message) => message?.tool_calls?.length) ?? whole;
  }

  /** What was released stands, even if a later parse would take it back. */
  #release({ content, reasoning_content, tool_calls = [] }: ParsedReply, isLast = false): Delta {
    const extend = <Key extends string>(released: Record<Key, string>, part: Key, parsed: string): string => {
      const added = parsed.startsWith(released[part]) ? parsed.slice(released[part].length) : "";
      if (added) released[part] = parsed;
      return added;
    };
    const calls = tool_calls.flatMap(({ id, function: { name, arguments: text } }, index) => {
      // Until its arguments begin, a call's name may be unfinished.
      if (!isLast && text === "") return [];
      this.#calls[index] ??= { id: id || newCallId(), name, arguments: "" };
      const call = this.#calls[index];
      const added = extend(call, "arguments", text || "{}");
      return added ? { id: call.id, name: call.name, arguments: added } : [];
    });
    const text = extend(this.#released, "text", content ?? "");
    return { text, reasoning: extend(this.#released, "reasoning", reasoning_content ?? ""), calls };
  }
}
