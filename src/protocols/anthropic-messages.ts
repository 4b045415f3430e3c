import { randomUUID } from "node:crypto";
import { parseArguments } from "../core/calls";
import type { ReplyEvent, StopReason } from "../core/generation";
import type { Completion } from "../turn/whole-history/complete";
import { readMessagesRequest } from "./anthropic-request";
import type { Surroundings, Translation } from "./translation";

/** Clients must send a thinking block's signature back, and some drop a block that has none. Nothing checks it here. */
const SIGNATURE = "kvchat";
const STOP_REASONS: Partial<Record<StopReason, string>> = {
  stopString: "stop_sequence",
  maxTokens: "max_tokens",
  contextFull: "model_context_window_exceeded",
  toolCalls: "tool_use",
};

export function anthropicMessage(given: unknown, { modelName: model, send, ignore }: Surroundings): Translation {
  const { request, isStreamed, onlyWarms, user } = readMessagesRequest(given, ignore);
  const head = { id: `msg_${randomUUID().replaceAll("-", "")}`, type: "message", role: "assistant", model };
  const announce = (type: string, fields: object = {}): void => void (isStreamed && send({ type, ...fields }, type));
  const blocks = new Blocks(announce);
  return {
    requests: [request],
    isStreamed,
    user,
    start(input_tokens) {
      const usage = { input_tokens, output_tokens: 0 };
      announce("message_start", { message: { ...head, content: [], stop_reason: null, stop_sequence: null, usage } });
    },
    keepAlive: () => announce("ping"),
    onEvent: (event) => onlyWarms || blocks.add(event),
    async finish([completion]) {
      const { stopReason, stopString, window } = completion;
      const ending = { stop_reason: STOP_REASONS[stopReason] ?? "end_turn", stop_sequence: stopString ?? null };
      const counts = { usage: usageOf(completion), omitted_messages: window.omitted };
      if (!isStreamed) return { ...head, content: onlyWarms ? [] : contentOf(completion), ...ending, ...counts };
      blocks.close();
      announce("message_delta", { delta: ending, ...counts });
      return void announce("message_stop");
    },
  };
}

/** Announces a reply's events as content blocks, of which one is open at a time. */
class Blocks {
  #index = -1;
  /** "text", "reasoning" or a call's id. */
  #open: string | undefined;

  constructor(private readonly announce: (type: string, fields: object) => void) {}

  add(event: ReplyEvent): void {
    if (event.type === "text")
      this.#write("text", { type: "text", text: "" }, { type: "text_delta", text: event.text });
    if (event.type === "reasoning")
      this.#write(
        "reasoning",
        { type: "thinking", thinking: "", signature: "" },
        { type: "thinking_delta", thinking: event.text },
      );
    if (event.type !== "toolCallDelta") return;
    const { id, name, arguments: partial_json } = event.call;
    this.#write(id, { type: "tool_use", id, name, input: {} }, { type: "input_json_delta", partial_json });
  }

  close(): void {
    if (this.#open === "reasoning") this.#write("reasoning", {}, { type: "signature_delta", signature: SIGNATURE });
    if (this.#open !== undefined) this.announce("content_block_stop", { index: this.#index });
    this.#open = undefined;
  }

  #write(key: string, content_block: object, delta: object): void {
    if (this.#open !== key) {
      this.close();
      this.#open = key;
      this.announce("content_block_start", { index: ++this.#index, content_block });
    }
    this.announce("content_block_delta", { index: this.#index, delta });
  }
}

function contentOf({ reasoning, text, toolCalls }: Completion): object[] {
  return [
    ...(reasoning ? [{ type: "thinking", thinking: reasoning, signature: SIGNATURE }] : []),
    ...(text ? [{ type: "text", text }] : []),
    ...toolCalls.map(({ id, name, arguments: input }) => ({
      type: "tool_use",
      id,
      name,
      input: parseArguments(input),
    })),
  ];
}

/** Anthropic's three counts of input add up to the prompt. Caching is free here, so none is counted as written. */
function usageOf({ usage: { promptTokens, cachedTokens, generatedTokens } }: Completion): object {
  return {
    input_tokens: promptTokens - cachedTokens,
    cache_read_input_tokens: cachedTokens,
    cache_creation_input_tokens: 0,
    output_tokens: generatedTokens,
  };
}
