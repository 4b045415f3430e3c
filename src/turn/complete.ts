import { digest } from "../core/digest";
import { type Engine, expectEngine, type PromptRequest } from "../core/engine";
import { invalid } from "../core/expect";
import type { Generation, ReplyEvent } from "../core/generation";
import { onAbort } from "../core/lifetime";
import { Lru } from "../core/lru";
import type { PromptMessage } from "../core/messages";
import { Reply } from "./reply";
import { type ReplyOptions, readReplyOptions } from "./reply-options";
import type { Schema } from "./tools/schema";
import { readTools, type Tool, tool } from "./tools/tool";

export interface CompletionRequest extends Omit<ReplyOptions<Schema | undefined>, "maxSteps"> {
  /** The whole history, system messages included. */
  messages: readonly PromptMessage[];
  tools?: readonly Tool[];
  owner?: string;
  /** False allows one call a reply. */
  parallelCalls?: boolean;
}

export type CompletionSettings = Omit<CompletionRequest, "messages" | "tools" | "toolChoice" | "schema" | "signal">;

export interface Completion extends Generation {
  message: PromptMessage;
}

interface Remembered {
  tokenIds: readonly number[] | undefined;
  /** What the template took for now. */
  time: number;
}

const MEMO_BYTES = 16 * 2 ** 20;
const ANSWER_TOOL = "final_answer";
const memos = new WeakMap<Engine, Lru<string, Remembered>>();
/** The idle work that the latest replies have left, until a request continues from one. */
const lookaheads = new Lru<Remembered, AbortController>(256);

/**
 * One reply for a caller that sends its whole history each time. The tokens of recent replies are
 * remembered, so a history that comes back as text has the very tokens that are in the cache.
 */
export function complete(engine: Engine, completion: CompletionRequest): Reply<undefined, Completion> {
  return new Reply(async (emit, controller) => {
    const { messages: given, tools: givenTools = [], owner, parallelCalls, ...options } = withAnswerTool(completion);
    const tools = readTools(givenTools);
    const { generation, prompt } = readReplyOptions(options, tools);
    if (given.every(({ role }) => role === "system"))
      throw invalid("at least one that is not a system message", "messages", given);

    const memo = memos.get(expectEngine(engine)) ?? new Lru(MEMO_BYTES);
    memos.set(engine, memo);
    const keyOf = (message: PromptMessage, before: PromptMessage | undefined): string =>
      digest(JSON.stringify([owner ?? null, before?.content, message.content.trim()]));
    let last: Remembered | undefined;
    const messages = given.map((message, index) => {
      const remembered = message.role === "assistant" ? memo.get(keyOf(message, given[index - 1])) : undefined;
      last = remembered ?? last;
      return remembered?.tokenIds ? { ...message, tokenIds: remembered.tokenIds } : message;
    });
    if (last) {
      lookaheads.get(last)?.abort();
      // An abort's stack trace holds on to the whole request.
      lookaheads.delete(last);
    }
    const time = last?.time ?? new Date().setHours(0, 0, 0, 0);
    const system = messages[0]!.role === "system" ? messages.shift()!.content : undefined;
    const request: PromptRequest = {
      ...prompt,
      system,
      messages,
      tools,
      owner,
      parallelCalls,
      time,
      cacheKey: chatKey(messages),
    };

    const answersByTool = tools.length > (completion.tools?.length ?? 0);
    const onEvent = (event: ReplyEvent): void => {
      if (!answersByTool || event.type === "reasoning") emit(event);
    };
    const stopListening = onAbort(generation.signal, () => controller.abort());
    const written = await engine
      .generate(request, { ...generation, signal: controller.signal }, { onEvent })
      .finally(stopListening);
    const result = answersByTool ? unwrapAnswer(written, emit) : written;
    const { text: content, reasoning, toolCalls, tokenIds } = result;
    const message: PromptMessage = { role: "assistant", content, reasoning, toolCalls, tokenIds };

    const remembered = { tokenIds, time };
    memo.add(keyOf(message, given.at(-1)), remembered, 1100 + 8 * (tokenIds?.length ?? 0));
    memo.trim();
    // Most clients drop the reasoning; one that has sent it back before will do so again.
    const expected = given.some((earlier) => earlier.reasoning) ? message : { ...message, reasoning: undefined };
    const history = [...messages, expected];
    const next = { ...request, messages: history, cacheKey: chatKey(history), draft: "" };
    const ahead = new AbortController();
    lookaheads.add(remembered, ahead, 1);
    lookaheads.trim();
    if (result.stopReason !== "aborted")
      engine.whenIdle(() => engine.prepare(next, { signal: ahead.signal, background: true }), ahead.signal);
    return { ...result, message };
  });
}

/** Tells chats apart by their first exchange, since many open with the same words. */
function chatKey(messages: readonly PromptMessage[]): string {
  const opening = messages.filter(({ role }) => role !== "system").slice(0, 2);
  return digest(JSON.stringify(opening.map(({ content }) => content.trim())));
}

/** A schema leaves no room for calls, so where both are wanted the answer is one more tool. */
function withAnswerTool(completion: CompletionRequest): CompletionRequest {
  const { schema, tools = [], toolChoice = "auto", ...rest } = completion;
  if (schema === undefined || tools.length === 0 || toolChoice === "none") return completion;
  if (toolChoice !== "auto") return { ...rest, tools, toolChoice };
  const answer = tool({ name: ANSWER_TOOL, description: "Gives the final answer.", parameters: schema });
  return { ...rest, tools: [...tools, answer], toolChoice: "required" };
}

function unwrapAnswer({ toolCalls = [], ...generation }: Generation, emit: (event: ReplyEvent) => void): Generation {
  const calls = toolCalls.filter(({ name }) => name !== ANSWER_TOOL);
  for (const call of calls) emit({ type: "toolCall", call });
  if (calls.length > 0 || toolCalls.length === 0)
    return { ...generation, text: "", ...(calls.length > 0 && { toolCalls: calls }) };
  const text = toolCalls[0]!.arguments;
  emit({ type: "text", text });
  return { ...generation, text, stopReason: "end" };
}
