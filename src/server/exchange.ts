import type { Response } from "express";
import type { Engine } from "../core/engine";
import { ApiError } from "../protocols/api-error";
import type { Send, Translation } from "../protocols/translation";
import { complete } from "../turn/whole-history/complete";
import type { Metrics } from "./metrics";

/** A reader that has stopped for this long after its reply is complete is cut off. */
const STALLED_MS = 60_000;

type Backend = { engine: Engine; metrics: Metrics };

/** Runs a request's turn and answers it. The turn is aborted if the client leaves. */
export async function respond(backend: Backend, response: Response, translation: Translation): Promise<void> {
  if (response.destroyed) return;
  const { request, windowAdvice = "start the server with --window truncate" } = translation;
  const { owner } = response.locals;
  // Without keys the server is on loopback, and all its callers count as one owner.
  const scope = translation.user ?? (owner === undefined ? "" : undefined);
  const reply = complete(backend.engine, { ...request, owner, scope }, windowAdvice);
  response.once("close", () => reply.abort());
  try {
    for await (const event of reply.events()) translation.onEvent(event);
    const completion = await reply;
    const { firstTokenMs } = completion.timings;
    if (firstTokenMs !== undefined) backend.metrics.observeFirstToken(firstTokenMs / 1000);
    response.socket?.setTimeout(STALLED_MS);
    const body = completion.stopReason === "aborted" ? undefined : await translation.finish(completion);
    if (body) response.json(body);
  } catch (cause) {
    const error = ApiError.from(cause);
    if (!translation.fail?.(error)) throw error;
  }
  response.end();
}

/** Aborted when the client has left, or has its answer. */
export function closingOf(response: Response): AbortSignal {
  const controller = new AbortController();
  response.once("close", () => controller.abort());
  return controller.signal;
}

/**
 * Headers go out with the first event, so an error before it still has its status. Writes are buffered
 * and never waited for: a slow reader holds up no one, and can hold no more than its own reply.
 */
export function eventsTo(response: Response): Send {
  return (data, name) => {
    if (!response.headersSent)
      response.writeHead(200, { "Content-Type": "text/event-stream", "Cache-Control": "no-store" });
    const text = typeof data === "string" ? data : JSON.stringify(data);
    response.write(`${name ? `event: ${name}\n` : ""}data: ${text}\n\n`);
  };
}
