import type { IncomingMessage } from "node:http";
import cors from "cors";
import type { RequestHandler } from "express";
import { invalid, isKey } from "../core/checks";
import { digest } from "../core/digest";
import { ApiError } from "../protocols/api-error";

export function isLoopback(hostname: string): boolean {
  return /^(localhost|(::ffff:)?127(\.\d{1,3}){3}|::1|\[::1\])$/i.test(hostname);
}

function isLocal(url: string): boolean {
  return URL.canParse(url) && isLoopback(new URL(url).hostname);
}

/** As browsers send it: in lower case, with no path and no default port. */
export function readOrigin(given: string, name: string): string {
  if (given === "*") return given;
  const url = typeof given === "string" && URL.canParse(given) ? new URL(given) : undefined;
  if (!url?.host || !["", "/"].includes(url.pathname))
    throw invalid("an origin such as https://app.example, or *", name, given);
  return `${url.protocol}//${url.host}`;
}

function isAllowed(origin: string, listed: readonly string[]): boolean {
  return isLocal(origin) || listed.includes(origin) || listed.includes("*");
}

/** Answers preflights itself, since they never carry a key. */
export function allowPages(listed: readonly string[]): RequestHandler {
  return cors({
    origin: (origin, decide) => decide(null, origin !== undefined && isAllowed(origin, listed)),
    methods: ["GET", "POST", "DELETE"],
    exposedHeaders: ["Retry-After"],
    maxAge: 600,
  });
}

/** A web page can reach a server on loopback, by a form or by rebinding its own name. These headers give it away. */
export function refuseForeigners(listed: readonly string[]): RequestHandler {
  return ({ headers: { host, origin }, socket: { remoteAddress } }, _response, next) => {
    // A Unix socket has no address.
    if (!isLocal(`http://${host}`) || !isLoopback(remoteAddress ?? "localhost"))
      throw new ApiError(403, "foreign_host", "This server answers only on loopback, and to a loopback Host");
    if (origin !== undefined && !isAllowed(origin, listed))
      throw new ApiError(
        403,
        "foreign_origin",
        "This server answers only pages on loopback, and those that its cors option names",
      );
    next();
  };
}

/** Says whose a request is, or undefined to refuse it. */
export type OwnerOf = (request: IncomingMessage) => string | undefined | Promise<string | undefined>;

/** Each key is an owner. Digests are compared, so the time taken tells nothing about a key. */
export function ownerByKey(keys: readonly string[]): OwnerOf {
  const owners = new Set(keys.map((key) => digest(key)));
  return ({ headers }) => {
    const sent = [/^Bearer +(.+)$/i.exec(headers.authorization ?? "")?.[1], headers["x-api-key"]];
    return sent.map((key) => digest(String(key ?? ""))).find((owner) => owners.has(owner));
  };
}

export function requireOwner(ownerOf: OwnerOf): RequestHandler {
  return async (request, response, next) => {
    const owner = await ownerOf(request);
    if (!owner)
      throw new ApiError(401, "invalid_api_key", "Send a valid key, as Authorization: Bearer KEY or x-api-key: KEY");
    response.locals.owner = isKey(owner, "the request's owner");
    next();
  };
}
