import { expectArray, invalid, is, isOwner, optional } from "../../core/checks";
import type { Claim } from "../../core/claims";
import { claimFor } from "../../core/claims";
import type { Engine } from "../../core/engine";
import { hasCode, KvchatError } from "../../core/errors";
import type { Emit } from "../../core/generation";
import { withoutOpeningFence } from "../../core/json";
import type { MessageInput } from "../../core/messages";
import { MAX_MESSAGES, splitContinued } from "../../core/messages";
import { withGrace, withSignals } from "../../core/signals";
import { Reply, type ReplyResult } from "../reply";
import { type ReplyOptions, readReplyOptions } from "../reply-options";
import type { Schema } from "../tools/schema";
import { compileSchema, parseValue } from "../tools/schema";
import { readTools, type Tool } from "../tools/tool";
import { runTurn } from "../turn";
import { isPolicy, WHOLE_HISTORY, type WindowPolicy } from "../window/policy";
import { unwrapAnswer, withAnswerTool } from "./answer-tool";
import { WholeHistory } from "./whole-history";

export interface CompletionSettings extends Omit<ReplyOptions, "maxSteps" | "toolChoice" | "schema" | "signal"> {
  owner?: string;
  /** Leaves out old messages when the history is too long, as for a `Conversation`. Default: `CONTEXT_OVERFLOW`. */
  window?: WindowPolicy;
  /** False allows one call a reply. */
  parallelCalls?: boolean;
}

export interface CompletionRequest extends CompletionSettings, Omit<ReplyOptions<Schema | undefined>, "maxSteps"> {
  /** The whole history, system messages included. */
  messages: readonly MessageInput[];
  tools?: readonly Tool[];
  /** Narrows who may reuse its tokens. */
  scope?: string;
  /** Given if the history is stored somewhere, and so may be erased or expire. */
  claim?: Claim;
}

export type Completion = ReplyResult<unknown>;

const WINDOW_ADVICE = "pass a policy such as truncateHead() as the `window` option";

/** A turn for a caller that sends its whole history each time. `advice` says how that caller asks for a window. */
export function complete(engine: Engine, request: CompletionRequest, advice = WINDOW_ADVICE): Reply<unknown> {
  const explain = (cause: Error): never => {
    if (!hasCode(cause, "CONTEXT_OVERFLOW")) throw cause;
    // Agents that have only the message know an overflow by these words, which are OpenAI's.
    const opening = `This model's maximum context length is ${engine.contextSize} tokens.`;
    const wayOut = request.window ? "" : ` To leave out old messages instead, ${advice}.`;
    throw new KvchatError("CONTEXT_OVERFLOW", `${opening} ${cause.message}${wayOut}`, { cause });
  };
  return new Reply((emit, own) =>
    withSignals([own, optional(is.signal)(request.signal, "signal"), engine.disposal], (signal) =>
      withGrace(signal, "the application's code", goOn(engine, request, emit, signal)),
    ).catch(explain),
  );
}

async function goOn(engine: Engine, request: CompletionRequest, emit: Emit, signal: AbortSignal): Promise<Completion> {
  const startedAt = performance.now();
  const {
    messages,
    tools: offered = [],
    owner,
    scope,
    claim,
    parallelCalls,
    window,
    ...rest
  } = withAnswerTool(request);
  const isEmpty = expectArray(messages, "messages", MAX_MESSAGES).every(({ role }) => role === "system");
  if (isEmpty) throw invalid("at least one that is not a system message", "messages", messages);
  const [tools, policy] = [readTools(offered), isPolicy(window ?? WHOLE_HISTORY, "window")];
  const options = readReplyOptions(rest, tools);
  const system = messages[0]?.role === "system" ? messages[0].content : undefined;
  const history = system === undefined ? messages : messages.slice(1);
  if (window === undefined) await engine.refuseIfHopeless?.({ owner, system, messages: history, tools, time: 0 });
  const whose = { owner: isOwner(owner, "owner"), scope, claim: claim ?? claimFor(owner, []) };
  const chat = await WholeHistory.recognise(engine, history, whose, system);

  const { id, time, memo, window: before } = chat.carried;
  const identity = { ...chat.home, time, shiftGroup: policy.kv === "shift" ? id : undefined };
  const setting = { ...identity, ...options.prompt, engine, policy, memo, system, tools, parallelCalls };
  const answersByTool = tools.length > (request.tools?.length ?? 0);
  const heard: Emit = (event) =>
    event.type !== "toolCallDelta" && (!answersByTool || event.type === "reasoning") && emit(event);
  const input = { history: chat.view, window: before, inputs: [], signal, emit: heard, startedAt };
  const outcome = await runTurn(setting, { ...options, ...input, schema: undefined });
  const result = answersByTool ? unwrapAnswer(outcome.result, emit) : outcome.result;
  if (request.schema && result.stopReason === "end") {
    // A reply that continues the last message is the rest of a value.
    const start = withoutOpeningFence(splitContinued(messages).text);
    await parseValue(options.schema ?? compileSchema(request.schema, "schema"), start + result.text);
  }
  await chat.remember(setting, result.message, outcome.window);
  return result;
}
