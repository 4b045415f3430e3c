import type { ReplyEvent } from "../core/generation";
import type { Completion, CompletionRequest } from "../turn/whole-history/complete";
import type { ApiError } from "./api-error";

/** Sends one event of a stream. */
export type Send = (data: unknown, name?: string) => void;

/** One request of some protocol as a turn, and the way from that turn back to the protocol's answer. */
export interface Translation {
  request: CompletionRequest;
  /** The client's own name for whoever is asking. Different users of one key share no more than owners do. */
  user?: string;
  /** How this protocol's clients ask for a window, if they can. */
  windowAdvice?: string;
  onEvent(event: ReplyEvent): unknown;
  /** The answer's body; undefined if it has been streamed. */
  finish(completion: Completion): Promise<object | undefined>;
  /** Returns whether it has told the client. */
  fail?(error: ApiError): boolean;
}

export function secondsNow(): number {
  return Math.floor(Date.now() / 1000);
}
