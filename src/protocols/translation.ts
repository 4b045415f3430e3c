import type { ReplyEvent } from "../core/generation";
import type { Completion, CompletionRequest } from "../turn/whole-history/complete";
import type { ApiError } from "./api-error";
import type { Ignore } from "./body";

/** Sends one event of a stream. */
export type Send = (data: unknown, name?: string) => void;

/** What a translation may use of the server. */
export interface Surroundings {
  modelName: string;
  send: Send;
  ignore: Ignore;
}

/** One request of some protocol as turns, and the way from those back to the protocol's answer. */
export interface Translation<Request = CompletionRequest, Result = Completion> {
  /** One for each reply that is wanted. */
  requests: Request[];
  isStreamed: boolean;
  /** The client's own name for whoever is asking. Different users of one key share no more than owners do. */
  user?: string;
  /** How this protocol's clients ask for a window, if they can. */
  windowAdvice?: string;
  /** Sends a stream's first events. `promptTokens` is 0 if the prompt is not built yet. */
  start?(promptTokens: number): void;
  /** Sends an event that says nothing new, for clients that time out on comments alone. */
  keepAlive?(): void;
  onEvent(event: ReplyEvent, choice: number): unknown;
  /** The answer's body; undefined if it has been streamed. */
  finish(results: [Result, ...Result[]]): Promise<object | undefined>;
  /** Returns whether it has told the client. */
  fail?(error: ApiError): boolean;
}

export function secondsNow(): number {
  return Math.floor(Date.now() / 1000);
}
