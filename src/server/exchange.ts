import type { Response } from "express";
import type { Watcher } from "../core/engine";
import { addUsage } from "../core/generation";
import type { Reply, ReplyResult } from "../core/reply";
import { ApiError } from "../protocols/api-error";
import type { Send, Translation } from "../protocols/translation";
import type { Metrics } from "./metrics";
import { outcomeOf } from "./request-log";

/** A reader that has stopped for this long after its reply is complete is cut off. */
const STALLED_MS = 60_000;
/** Well under the idle limits of proxies and clients. */
const KEEP_ALIVE_MS = 5000;

/** Whose request it is, and who may reuse its tokens. */
export type Caller = { owner: string | undefined; scope: string | undefined; watcher: Watcher };
type Finished = Pick<ReplyResult, "usage" | "timings" | "stopReason">;

/** Runs a request's turns and answers it. They are aborted if the client leaves. */
export async function respond<Request, Result extends Finished>(
  response: Response,
  translation: Translation<Request, Result>,
  metrics: Metrics,
  run: (request: Request, caller: Caller) => Reply<unknown, Result>,
): Promise<void> {
  if (response.destroyed) return;
  const [outcome, stream] = [outcomeOf(response), new Stream(response, translation)];
  const { owner } = response.locals;
  // Without keys the server is on loopback, and all its callers count as one owner.
  const scope = translation.user ?? (owner === undefined ? "" : undefined);
  let accepted = 0;
  const watcher: Watcher = {
    onAccepted: (promptTokens) => void (++accepted === translation.requests.length && stream.open(promptTokens)),
    onMiss(miss) {
      outcome.miss ??= miss;
    },
  };
  const replies = translation.requests.map((request) => run(request, { owner, scope, watcher }));
  response.once("close", () => replies.forEach((reply) => void reply.abort()));
  const follow = async (reply: Reply<unknown, Result>, choice: number): Promise<Result> => {
    for await (const event of reply.events()) {
      if (response.writableEnded) break;
      stream.open(0);
      translation.onEvent(event, choice);
    }
    return reply;
  };
  try {
    const results = (await Promise.all<Result>(replies.map(follow))) as Result[] as [Result, ...Result[]];
    outcome.usage = results.map(({ usage }) => usage).reduce(addUsage);
    const { firstTokenMs } = results[0].timings;
    if (firstTokenMs !== undefined) metrics.observeFirstToken(firstTokenMs / 1000);
    response.socket?.setTimeout(STALLED_MS);
    const body = results.some(({ stopReason }) => stopReason === "aborted")
      ? undefined
      : await translation.finish(results);
    if (body) response.json(body);
  } catch (cause) {
    const error = ApiError.from(cause);
    outcome.code = error.code;
    if (!translation.fail?.(error)) throw error;
  } finally {
    stream.stop();
  }
  response.end();
}

/** Opens as soon as the request can no longer be refused, so that a refusal still has its status, and then never falls silent. */
class Stream {
  readonly #timer: NodeJS.Timeout | undefined;

  constructor(
    private readonly response: Response,
    private readonly translation: Pick<Translation, "isStreamed" | "start" | "keepAlive">,
  ) {
    this.#timer = translation.isStreamed ? setInterval(() => this.#keepAlive(), KEEP_ALIVE_MS) : undefined;
  }

  open(promptTokens: number): void {
    if (!this.translation.isStreamed || this.response.headersSent) return;
    sendHeaders(this.response);
    this.translation.start?.(promptTokens);
  }

  stop(): void {
    clearInterval(this.#timer);
  }

  #keepAlive(): void {
    this.open(0);
    this.response.write(": keep-alive\n\n");
    this.translation.keepAlive?.();
  }
}

/** Aborted when the client has left, or has its answer. */
export function closingOf(response: Response): AbortSignal {
  const controller = new AbortController();
  response.once("close", () => controller.abort());
  return controller.signal;
}

/** Writes are buffered and never waited for: a slow reader holds up no one, and can hold no more than its own reply. */
export function eventsTo(response: Response): Send {
  return (data, name) => {
    if (!response.headersSent) sendHeaders(response);
    const text = typeof data === "string" ? data : JSON.stringify(data);
    response.write(`${name ? `event: ${name}\n` : ""}data: ${text}\n\n`);
  };
}

function sendHeaders(response: Response): void {
  // The last two keep compression and nginx from holding events back.
  const headers = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-store, no-transform",
    "X-Accel-Buffering": "no",
  };
  response.writeHead(200, headers).flushHeaders();
}
