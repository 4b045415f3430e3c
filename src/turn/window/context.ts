import { invalid, isText } from "../../core/checks";
import type { PromptRequest } from "../../core/engine";
import type { Message } from "../../core/messages";

export interface ContextRequest {
  /** The text of the user's message that this turn answers. */
  question: string;
  /** The current branch, up to where the turn begins. */
  messages: readonly Message[];
  owner: string | undefined;
  /** Aborted with the turn. */
  signal: AbortSignal;
}

/** Gives one turn's context, or nothing. */
export type ContextSource = (request: ContextRequest) => string | undefined | Promise<string | undefined>;

export function readContext(given: unknown): string | undefined {
  if (given === undefined || given === null) return undefined;
  if (typeof given !== "string") throw invalid("a string or undefined", "the result of context", given);
  return isText(given, "context");
}

/** The context joins the question, since not every template can show another message there. */
export function withContext(request: PromptRequest, context: string | undefined): PromptRequest {
  const index = request.messages.findLastIndex(({ role }) => role === "user");
  const question = request.messages[index];
  if (!context?.trim() || !question) return request;
  const parts = question.parts && [{ type: "text" as const, text: `${context}\n` }, ...question.parts];
  const shown = { role: question.role, content: `${context}\n\n${question.content}`, parts };
  return { ...request, messages: request.messages.with(index, shown), unstoredFrom: index };
}
