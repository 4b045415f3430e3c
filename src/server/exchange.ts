import type { Response } from "express";
import type { Engine } from "../core/engine";
import type { ReplyEvent } from "../core/generation";
import { type Completion, type CompletionRequest, complete } from "../turn/complete";
import type { Metrics } from "./metrics";

/** A reader that has stopped for this long after its reply is complete is cut off. */
const STALLED_MS = 60_000;

export interface Backend {
  engine: Engine;
  modelName: string;
  metrics: Metrics;
}

/** Runs one completion for a client, and aborts it if the client leaves. Undefined in that case. */
export async function runCompletion(
  { engine, metrics }: Backend,
  response: Response,
  request: CompletionRequest,
  onEvent: ((event: ReplyEvent) => void) | undefined,
): Promise<Completion | undefined> {
  if (response.destroyed) return undefined;
  const startedAt = performance.now();
  const reply = complete(engine, { ...request, owner: response.locals.owner });
  response.once("close", () => reply.abort());
  if (onEvent) for await (const event of reply.events()) onEvent(event);
  const completion = await reply;
  if (completion.firstTokenAt !== undefined) metrics.observeFirstToken((completion.firstTokenAt - startedAt) / 1000);
  response.socket?.setTimeout(STALLED_MS);
  return completion.stopReason === "aborted" ? undefined : completion;
}

/**
 * Headers go out with the first event, so an error before it still has its status. Writes are buffered
 * and never waited for: a slow reader holds up no one, and can hold no more than its own reply.
 */
export function sendEvent(response: Response, data: unknown, name?: string): void {
  if (!response.headersSent)
    response.writeHead(200, { "Content-Type": "text/event-stream", "Cache-Control": "no-store" });
  response.write(
    `${name ? `event: ${name}\n` : ""}data: ${typeof data === "string" ? data : JSON.stringify(data)}\n\n`,
  );
}

export function secondsNow(): number {
  return Math.floor(Date.now() / 1000);
}
