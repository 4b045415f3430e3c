import { setImmediate } from "node:timers/promises";
import { newCallId, readToolCall } from "../core/calls";
import { expectArray, expectObject, is, type Options, optional, readOptions } from "../core/checks";
import type { GenerationHooks, PromptRequest } from "../core/engine";
import { KvchatError } from "../core/errors";
import type { Generation } from "../core/generation";
import { type GenerationOptions, readGenerationOptions } from "../core/generation-options";
import type { JsonObject } from "../core/json";
import { StopStrings } from "../output/stop-strings";
import { type Abortable, StatelessEngine } from "./stateless";

export interface RecordedRequest extends PromptRequest {
  options: GenerationOptions;
}

export type Canned =
  | string
  | Error
  | { text?: string; reasoning?: string; toolCalls?: { name: string; arguments?: JsonObject | string }[] };
/** An error is thrown; a function is asked when its turn comes. */
export type ScriptedReply = Canned | ((request: RecordedRequest) => Canned | Promise<Canned>);

const scriptedOptions = { contextSize: optional(is.integer(8), 4096) };
export type ScriptedOptions = Options<typeof scriptedOptions>;

/** Gives canned replies in order, a word at a time, and counts a token for each word. */
export class ScriptedEngine extends StatelessEngine {
  /** Every request for a reply so far. */
  readonly requests: RecordedRequest[] = [];

  constructor(
    private readonly replies: readonly ScriptedReply[],
    contextSize: number,
  ) {
    super(contextSize, async (text) => wordsOf(text).length);
  }

  protected async reply(request: PromptRequest, options: Abortable, { onEvent }: GenerationHooks): Promise<Generation> {
    const recorded = { ...request, options };
    const next = this.replies[this.requests.push(recorded) - 1];
    if (next === undefined)
      throw new KvchatError("NOT_FOUND", `The script has ${this.replies.length} replies, and all are used`);
    const canned = typeof next === "function" ? await next(recorded) : next;
    if (canned instanceof Error) throw canned;
    const given = typeof canned === "string" ? { text: canned } : expectObject(canned, "a scripted reply");
    const { text = "", reasoning = "", toolCalls = [] } = given;

    const promptTokens = await this.measure(request);
    const usage = { promptTokens, cachedTokens: 0, evaluatedTokens: promptTokens, generatedTokens: 0 };
    const generation: Generation = { text: "", stopReason: "end", usage };
    const stops = new StopStrings(readGenerationOptions(options).stop);
    const write = (type: "text" | "reasoning", piece: string): void => {
      if (piece === "") return;
      generation[type] = (generation[type] ?? "") + piece;
      onEvent?.({ type, text: piece });
    };
    write("text", options.prefix ?? "");
    const said = { reasoning, text };
    const words = (["reasoning", "text"] as const).flatMap((type) =>
      wordsOf(said[type]).map((word) => ({ type, word })),
    );
    for (const { type, word } of words) {
      await setImmediate();
      if (options.signal?.aborted) generation.stopReason = "aborted";
      else if (usage.generatedTokens === options.maxTokens) generation.stopReason = "maxTokens";
      if (generation.stopReason !== "end") break;
      usage.generatedTokens++;
      generation.lastTokenAt = performance.now();
      generation.firstTokenAt ??= generation.lastTokenAt;
      write(type, type === "text" ? stops.push(word) : word);
      if (stops.stopped) return { ...generation, stopReason: "stopString", stopString: stops.found };
    }
    write("text", stops.flush());
    if (toolCalls.length === 0 || generation.stopReason !== "end") return generation;
    const calls = toolCalls.map(({ name, arguments: given = {} }) =>
      readToolCall({ id: newCallId(), name, arguments: typeof given === "string" ? given : JSON.stringify(given) }),
    );
    for (const call of calls) onEvent?.({ type: "toolCall", call });
    return { ...generation, toolCalls: calls, stopReason: "toolCalls" };
  }
}

/**
 * An engine for your own tests. It loads no addon and no model.
 *
 * @example
 * const engine = scriptedEngine([{ toolCalls: [{ name: "status", arguments: { order: 1 } }] }, "It has shipped."]);
 */
export function scriptedEngine(replies: readonly ScriptedReply[], options: ScriptedOptions = {}): ScriptedEngine {
  const { contextSize } = readOptions(scriptedOptions, options, "scriptedEngine's options");
  return new ScriptedEngine([...expectArray(replies, "replies")], contextSize);
}

function wordsOf(text: string): string[] {
  return text === "" ? [] : text.split(/(?<=\S)(?=\s)/);
}
