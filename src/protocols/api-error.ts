import { type ErrorCode, KvchatError } from "../core/errors";

/** An error that a client is told of. */
export class ApiError extends Error {
  constructor(
    readonly status: number,
    readonly code: string,
    message: string,
    readonly param: string | null = null,
  ) {
    super(message);
  }

  static from(error: unknown): ApiError {
    if (error instanceof ApiError) return error;
    const known = error instanceof KvchatError ? STATUSES[error.code] : undefined;
    if (known) return new ApiError(known[0], known[1], (error as Error).message);
    // Express's body parser marks the errors that are the client's.
    const { expose, status, message } = error as { expose?: boolean; status: number; message: string };
    if (expose && status === 413)
      return new ApiError(413, "request_too_large", `The body is over ${(error as { limit: number }).limit} bytes`);
    if (error instanceof URIError) return new ApiError(400, "invalid_url", message);
    if (expose) return new ApiError(status, "invalid_json", message);
    console.error(error);
    return new ApiError(500, "server_error", "The server failed; its log has the reason");
  }

  get body(): { error: { message: string; type: string; param: string | null; code: string } } {
    const type =
      this.status >= 500 ? "server_error" : this.status === 429 ? "rate_limit_error" : "invalid_request_error";
    return { error: { message: this.message, type, param: this.param, code: this.code } };
  }

  get anthropicBody(): object {
    const type = ANTHROPIC_TYPES[this.status] ?? (this.status >= 500 ? "api_error" : "invalid_request_error");
    // Anthropic's clients compact when they see these words.
    const opening = this.code === "context_length_exceeded" ? "prompt is too long: " : "";
    return { type: "error", error: { type, message: opening + this.message, details: { error_code: this.code } } };
  }
}

const ANTHROPIC_TYPES: Record<number, string> = {
  401: "authentication_error",
  403: "permission_error",
  404: "not_found_error",
  413: "request_too_large",
  429: "rate_limit_error",
  503: "overloaded_error",
};

const STATUSES: Partial<Record<ErrorCode, [status: number, code: string]>> = {
  INVALID_ARGUMENT: [400, "invalid_value"],
  UNSUPPORTED: [400, "unsupported_value"],
  TEMPLATE_ERROR: [400, "invalid_prompt"],
  CONTEXT_OVERFLOW: [400, "context_length_exceeded"],
  INVALID_OUTPUT: [422, "invalid_output"],
  NOT_FOUND: [404, "not_found"],
  ABORTED: [499, "aborted"],
  QUEUE_FULL: [429, "queue_full"],
  DISPOSED: [503, "shutting_down"],
};
