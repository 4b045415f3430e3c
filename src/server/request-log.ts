import type { RequestHandler, Response } from "express";
import type { Watcher } from "../core/engine";
import type { Usage } from "../core/generation";
import type { Ignore } from "../protocols/body";

type Miss = Parameters<Required<Watcher>["onMiss"]>[0];

/** What is known of a request by the time that it ends. */
export type Outcome = { usage?: Usage; miss?: Miss; code?: string };

/** A client could otherwise fill the memory and the log with names. */
const MAX_NAMES = 256;
/** Probes would drown out the rest. */
const QUIET_PATHS = ["/health", "/metrics"];

export function outcomeOf(response: Response): Outcome {
  response.locals.outcome ??= {};
  return response.locals.outcome;
}

/** One line for each request. It has counts and positions, and never a prompt's text. */
export function logRequests(log: (line: string) => void): RequestHandler {
  return ({ method, path }, response, next) => {
    const startedAt = performance.now();
    response.once("close", () => {
      if (QUIET_PATHS.includes(path) || method === "OPTIONS") return;
      const { usage, miss, code } = outcomeOf(response);
      const status = response.writableEnded ? [response.statusCode, code].filter(Boolean).join(" ") : "left";
      const parts = [
        `${method} ${printable(path)} ${status} in ${Math.round(performance.now() - startedAt)} ms`,
        usage &&
          `${usage.cachedTokens} tokens reused, ${usage.evaluatedTokens} evaluated, ${usage.generatedTokens} generated`,
        miss &&
          `parted from the cache at token ${miss.position}, in the ${miss.isInHead ? "system prompt or tools" : "messages"}`,
      ];
      log(parts.filter(Boolean).join("; "));
    });
    next();
  };
}

export function logIgnoredOnce(log: (line: string) => void): Ignore {
  const seen = new Set<string>();
  return (given) => {
    const name = printable(given);
    if (seen.has(name) || seen.size === MAX_NAMES) return;
    seen.add(name);
    log(`Ignoring ${name}, here and in later requests`);
  };
}

function printable(text: string): string {
  return text.slice(0, 80).replace(/[^!-~]/g, "?");
}
