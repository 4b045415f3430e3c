import type { RequestHandler } from "express";
import { digest } from "../core/digest";
import { ApiError } from "../protocols/api-error";

export function isLoopback(hostname: string): boolean {
  return /^(localhost|127(\.\d{1,3}){3}|::1|\[::1\])$/i.test(hostname);
}

/** A web page can reach a server on loopback, by a form or by rebinding its own name. These headers give it away. */
export const refuseForeignPages: RequestHandler = (request, _response, next) => {
  const isLocal = (url: string): boolean => URL.canParse(url) && isLoopback(new URL(url).hostname);
  const { host, origin } = request.headers;
  if (!isLocal(`http://${host}`))
    throw new ApiError(403, "foreign_host", "This server answers only to a loopback Host");
  if (origin !== undefined && !isLocal(origin))
    throw new ApiError(403, "foreign_origin", "This server answers only pages on loopback");
  next();
};

/** Each key is an owner. Digests are compared, so the time taken tells nothing about a key. */
export function requireKey(keys: readonly string[]): RequestHandler {
  const owners = new Set(keys.map((key) => digest(key)));
  return (request, response, next) => {
    const owner = digest(/^Bearer +(.+)$/i.exec(request.headers.authorization ?? "")?.[1] ?? "");
    if (!owners.has(owner))
      throw new ApiError(401, "invalid_api_key", "Send a valid key as: Authorization: Bearer KEY");
    response.locals.owner = owner;
    next();
  };
}
