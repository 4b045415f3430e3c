import { is, optional } from "../../core/checks";
import type { Engine } from "../../core/engine";
import { hasCode, KvchatError } from "../../core/errors";
import type { Emit } from "../../core/generation";
import { withoutOpeningFence } from "../../core/json";
import { splitContinued } from "../../core/messages";
import { Reply, type ReplyResult } from "../../core/reply";
import { withGrace, withSignals } from "../../core/signals";
import { compileSchema, parseValue } from "../tools/schema";
import { runTurn } from "../turn";
import { isPolicy, WHOLE_HISTORY } from "../window/policy";
import { unwrapAnswer } from "./answer-tool";
import { withCallDeltas } from "./call-deltas";
import { type CompletionRequest, type CompletionSettings, readCompletionRequest } from "./request";
import { WholeHistory } from "./whole-history";

export type { CompletionRequest, CompletionSettings };

export interface Completion extends ReplyResult<unknown> {
  /** How many of the generated tokens were reasoning. */
  reasoningTokens: number;
}

const WINDOW_ADVICE = "pass a policy such as truncateHead() as the `window` option";

/** A turn for a caller that sends its whole history each time. `advice` says how that caller asks for a window. */
export function complete(
  engine: Engine,
  request: CompletionRequest,
  advice = WINDOW_ADVICE,
): Reply<unknown, Completion> {
  const explain = (cause: Error): never => {
    if (!hasCode(cause, "CONTEXT_OVERFLOW")) throw cause;
    // Agents that have only the message know an overflow by these words, which are OpenAI's.
    const opening = `This model's maximum context length is ${engine.contextSize} tokens.`;
    const wayOut = request.window ? "" : ` To leave out old messages instead, ${advice}.`;
    throw new KvchatError("CONTEXT_OVERFLOW", `${opening} ${cause.message}${wayOut}`, { cause });
  };
  return new Reply((emit, own) =>
    withSignals([own, optional(is.signal)(request.signal, "signal"), engine.disposal], (signal) =>
      withGrace(signal, "the application's code", goOn(engine, request, withCallDeltas(emit), signal)),
    ).catch(explain),
  );
}

async function goOn(engine: Engine, request: CompletionRequest, emit: Emit, signal: AbortSignal): Promise<Completion> {
  const startedAt = performance.now();
  const { messages, parallelCalls, window, watcher } = request;
  const { system, history, tools, options, whose } = readCompletionRequest(request);
  const policy = isPolicy(window ?? WHOLE_HISTORY, "window");
  if (window === undefined)
    await engine.refuseIfHopeless?.({ owner: whose.owner, system, messages: history, tools, time: 0 });
  const chat = await WholeHistory.recognise(engine, history, whose, system);

  const { id, time, memo, window: before } = chat.carried;
  const identity = { ...chat.home, time, shiftGroup: policy.kv === "shift" ? id : undefined };
  const setting = { ...identity, ...options.prompt, engine, policy, memo, system, tools, parallelCalls };
  const answersByTool = tools.length > (request.tools?.length ?? 0);
  const heard: Emit = (event) => (!answersByTool || event.type === "reasoning") && emit(event);
  const input = { history: chat.view, window: before, inputs: [], signal, emit: heard, watcher, startedAt };
  const outcome = await runTurn(setting, { ...options, ...input, schema: undefined });
  const result = answersByTool && request.schema ? unwrapAnswer(outcome.result, request.schema, emit) : outcome.result;
  if (request.schema && result.stopReason === "end") {
    // A reply that continues the last message is the rest of a value.
    const start = withoutOpeningFence(splitContinued(messages).text);
    await parseValue(options.schema ?? compileSchema(request.schema, "schema"), start + result.text);
  }
  await chat.remember(setting, result.message, outcome.window);
  const reasoningTokens = result.reasoning ? await engine.countTokens(result.reasoning) : 0;
  return { ...result, reasoningTokens: Math.min(reasoningTokens, result.usage.generatedTokens) };
}
