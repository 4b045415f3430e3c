import { expectArray, invalid, isOwner } from "../../core/checks";
import type { Claim } from "../../core/claims";
import { claimFor } from "../../core/claims";
import type { Engine, Watcher } from "../../core/engine";
import { MAX_MESSAGES, type MessageInput } from "../../core/messages";
import { type ReplyOptions, readReplyOptions, type TurnOptions } from "../reply-options";
import type { Schema } from "../tools/schema";
import { readTools, type Tool } from "../tools/tool";
import type { WindowPolicy } from "../window/policy";
import { withAnswerTool } from "./answer-tool";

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
  watcher?: Watcher;
}

interface ReadRequest {
  system: string | undefined;
  history: readonly MessageInput[];
  tools: readonly Tool[];
  options: TurnOptions;
  whose: { owner: string | undefined; scope: string | undefined; claim: Claim };
}

export function readCompletionRequest(request: CompletionRequest): ReadRequest {
  const {
    messages,
    tools: offered = [],
    owner,
    scope,
    claim,
    parallelCalls: _calls,
    window: _window,
    watcher: _watcher,
    ...rest
  } = withAnswerTool(request);
  const isEmpty = expectArray(messages, "messages", MAX_MESSAGES).every(({ role }) => role === "system");
  if (isEmpty) throw invalid("at least one that is not a system message", "messages", messages);
  const tools = readTools(offered);
  const system = messages[0]?.role === "system" ? messages[0].content : undefined;
  return {
    system,
    history: system === undefined ? messages : messages.slice(1),
    tools,
    options: readReplyOptions(rest, tools),
    whose: { owner: isOwner(owner, "owner"), scope, claim: claim ?? claimFor(owner, []) },
  };
}

/** The length of the request's prompt with all of its history. Counting may stop at twice the window. */
export function countPrompt(engine: Engine, request: CompletionRequest): Promise<number> {
  const { system, history: messages, tools, options, whose } = readCompletionRequest(request);
  return engine.measure({ ...whose, ...options.prompt, system, messages, tools, time: Date.now() });
}
