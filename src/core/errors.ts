export type ErrorCode =
  | "ABORTED"
  | "ADDON_MISSING"
  | "BUSY"
  | "CACHE_FULL"
  | "CONFLICT"
  | "CONTEXT_OVERFLOW"
  | "DAMAGED"
  | "DISPOSED"
  | "DOWNLOAD_FAILED"
  | "INVALID_ARGUMENT"
  | "INVALID_MODEL"
  | "INVALID_OUTPUT"
  | "INVALID_STATE"
  | "NATIVE_FAILURE"
  | "NOT_FOUND"
  | "OUT_OF_MEMORY"
  | "QUEUE_FULL"
  | "REMOTE_FAILED"
  | "STORE_FAILED"
  | "TEMPLATE_ERROR"
  | "UNSUPPORTED";

/** Every error that kvchat raises. `code` is stable; the message names the cause and the way out. */
export class KvchatError extends Error {
  override readonly name = "KvchatError";

  constructor(
    readonly code: ErrorCode,
    message: string,
    options?: ErrorOptions,
  ) {
    super(message, options);
  }
}

export function hasCode(error: unknown, code: string): boolean {
  return (error as { code?: unknown } | null)?.code === code;
}

export function throwIfAborted(signal: AbortSignal | undefined, what: string): void {
  if (signal?.aborted) throw new KvchatError("ABORTED", `${what} was aborted`, { cause: signal.reason });
}

export function contextOverflow(what: string, tokens: number, contextSize: number): KvchatError {
  // Counting may stop at twice the window.
  const count = tokens > 2 * contextSize ? `at least ${tokens}` : tokens;
  const cause = `${what} takes ${count} tokens, which leaves no room for a reply in a window of ${contextSize}`;
  return new KvchatError("CONTEXT_OVERFLOW", `${cause}. Shorten it or raise contextSize.`);
}

/** For `catch`: says what failed, and keeps the cause. */
export function rethrowAs(code: ErrorCode, what: string): (cause: unknown) => never {
  return (cause) => {
    throw new KvchatError(code, `${what}: ${(cause as Error)?.message || cause}`, { cause });
  };
}
