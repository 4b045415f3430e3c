import type { ToolCall } from "../core/calls";
import type { ReplyEvent } from "../core/generation";
import type { JsonObject } from "../core/json";
import { toLogprob } from "./openai-results";
import { customInputOf, type OfferedTools } from "./openai-tools";

const KINDS = {
  text: { part: "output_text", item: { type: "message", role: "assistant" }, prefix: "msg" },
  reasoning: { part: "reasoning_text", item: { type: "reasoning", summary: [] }, prefix: "rs" },
};

type Place = { item_id: string; output_index: number };
type OpenText = { type: keyof typeof KINDS; place: Place; text: string; logprobs: JsonObject[] };

/** An item's id holds its response's, so that a reference to it needs no index. */
export function responseIdOf(itemId: string): string {
  return `resp_${itemId.split("_")[1]}`;
}

/** Builds a response's output items from a reply's events, announcing each step as the streaming API does. */
export class OutputItems {
  /** A call that was cut off never gets its place here, so no client runs half of one. */
  readonly #finished: JsonObject[] = [];
  readonly #calls = new Map<string, Place>();
  #count = 0;
  #open: OpenText | undefined;

  constructor(
    private readonly responseId: string,
    private readonly tools: OfferedTools,
    private readonly announce: (type: string, fields: object) => void,
  ) {}

  add(event: ReplyEvent): void {
    if (this.#open?.type !== event.type) this.#closeText();
    if (event.type === "toolCallDelta") this.#continueCall(event.call);
    else if (event.type === "toolCall") this.#finishCall(event.call);
    else if (event.type !== "toolResult") {
      this.#open ??= this.#startText(event.type);
      const logprobs = event.logprobs?.map(toLogprob) ?? [];
      this.#open.text += event.text;
      this.#open.logprobs.push(...logprobs);
      this.announce(`response.${KINDS[event.type].part}.delta`, {
        ...this.#open.place,
        content_index: 0,
        delta: event.text,
        logprobs,
      });
    }
  }

  finish(): JsonObject[] {
    this.#closeText();
    return this.#finished.filter(Boolean);
  }

  #startText(type: OpenText["type"]): OpenText {
    const open = {
      type,
      place: this.#start(KINDS[type].prefix, { ...KINDS[type].item, content: [] }),
      text: "",
      logprobs: [],
    };
    this.announce("response.content_part.added", { ...open.place, content_index: 0, part: partOf(open) });
    return open;
  }

  #closeText(): void {
    if (this.#open === undefined) return;
    const [{ type, place, text, logprobs }, part] = [this.#open, partOf(this.#open)];
    this.#open = undefined;
    this.announce(`response.${KINDS[type].part}.done`, { ...place, content_index: 0, text, logprobs });
    this.announce("response.content_part.done", { ...place, content_index: 0, part });
    this.#finish(place, { ...KINDS[type].item, content: [part] });
  }

  #continueCall(call: ToolCall): void {
    const { isCustom } = this.tools.clientToolOf(call);
    const place =
      this.#calls.get(call.id) ?? this.#start(isCustom ? "ctc" : "fc", this.#itemOf({ ...call, arguments: "" }));
    this.#calls.set(call.id, place);
    if (!isCustom) this.announce("response.function_call_arguments.delta", { ...place, delta: call.arguments });
  }

  #finishCall(call: ToolCall): void {
    const [place, item] = [this.#calls.get(call.id), this.#itemOf(call)];
    if (place === undefined) return;
    if (item.input === undefined)
      this.announce("response.function_call_arguments.done", { ...place, name: item.name, arguments: call.arguments });
    else {
      this.announce("response.custom_tool_call_input.delta", { ...place, delta: item.input });
      this.announce("response.custom_tool_call_input.done", { ...place, input: item.input });
    }
    this.#finish(place, item);
  }

  #itemOf(call: ToolCall): JsonObject {
    const { name, namespace, isCustom } = this.tools.clientToolOf(call);
    const own = isCustom
      ? { type: "custom_tool_call", input: customInputOf(call) }
      : { type: "function_call", arguments: call.arguments };
    return { ...own, call_id: call.id, name, ...(namespace && { namespace }) };
  }

  #start(prefix: string, item: JsonObject): Place {
    const output_index = this.#count++;
    const id = `${this.responseId.replace("resp", prefix)}_${output_index}`;
    this.announce("response.output_item.added", { output_index, item: { ...item, id, status: "in_progress" } });
    return { item_id: id, output_index };
  }

  #finish({ item_id: id, output_index }: Place, own: JsonObject): void {
    const item = { ...own, id, status: "completed" };
    this.announce("response.output_item.done", { output_index, item });
    this.#finished[output_index] = item;
  }
}

function partOf({ type, text, logprobs }: OpenText): JsonObject {
  return { type: KINDS[type].part, text, ...(type === "text" && { annotations: [], logprobs }) };
}
