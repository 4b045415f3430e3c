import type { Claim } from "../core/claims";
import type { Home, PromptRequest } from "../core/engine";
import { type Spans, wholeSpans } from "./spans";

/** Spans, and who may reuse them. */
export interface Scoped extends Spans {
  /** The leading tokens (system prompt and tools) that anyone with exactly the same ones may share. */
  readonly headLength: number;
  /** The rest is shared only within this scope. */
  readonly scope: string;
  /** Given if the head, too, is shared only among prompts that have this. */
  readonly seal?: string;
  readonly claim?: Claim;
  /** The id of the `Conversation` whose prompt it is, if any. */
  readonly conversation?: string;
  /** Given if strangers share the scope: the greatest length, up to this one, at which reuse may end. */
  lastStop?(length: number): number;
}

export interface Prompt extends Scoped {
  /** Ascending lengths that a later prompt is likely to branch from. */
  readonly boundaries: readonly number[];
  /** A cache that holds this many tokens has the last reply, so lower tiers have nothing to add. */
  readonly knownLength: number;
  /** Cached tokens may be moved into place, which is approximate; the scope is then private. */
  readonly mayShift: boolean;
}

/** Whether the request's scope is the one that all callers without an owner share. */
export function isAmongStrangers({ owner, scope }: Home): boolean {
  return owner === undefined && scope === undefined;
}

export function scopeOf({ owner, scope, isSealed, shiftGroup }: PromptRequest): string {
  // A seal is the whole scope, so that a stored copy may get another owner and stay warm.
  return JSON.stringify([isSealed ? 0 : owner, scope, shiftGroup]);
}

/** How many tokens agree from `a[aStart]` and `b[bStart]` on, up to `limit`. */
export function commonLength(a: Int32Array, b: Int32Array, limit: number, aStart = 0, bStart = 0): number {
  const end = Math.min(limit, a.length - aStart, b.length - bStart);
  let length = 0;
  while (length < end && a[aStart + length] === b[bStart + length]) length++;
  return length;
}

/** How much of the first `length` tokens of `held` may serve `wanted`. */
export function shareableLength(held: Scoped, length: number, wanted: Scoped): number {
  if (held.scope === wanted.scope) return wholeSpans(wanted, commonLength(held.tokens, wanted.tokens, length));
  // All or nothing, or a guessed system prompt would be confirmed token by token.
  const { headLength } = held;
  if (held.seal !== wanted.seal || headLength !== wanted.headLength) return 0;
  return commonLength(held.tokens, wanted.tokens, headLength) === headLength ? Math.min(length, headLength) : 0;
}

/** How much of a prefix that the cache holds `wanted` may be seen to reuse. */
export function reusableLength(wanted: Scoped, held: number): number {
  return wanted.lastStop?.(held) ?? held;
}
