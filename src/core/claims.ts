// Whatever is derived from someone's text, in any cache, carries a claim. Erasing and expiry make claims void, and each
// cache then drops what is void. Work that was under way keeps its old claim, so it cannot bring the text back.
import { sweepTime } from "./alarm";
import { digest } from "./digest";

export interface Claim {
  /** Erasing any of these voids it. In order: the conversation, those that it was forked from, and its owner. */
  readonly holders: readonly string[];
  /** How many erasures there had been when it was made. Later ones void it. */
  readonly erasuresBefore: number;
  /** The `ttlMs` of the store that has the text. */
  readonly ttlMs: number | undefined;
  /** Milliseconds since 1970, or Infinity. */
  readonly expiresAt: number;
}

/** Caches are purged at each erasure, so the record need only outlast the work that was under way. */
const REMEMBERED = 10_000;
const lastErasures = new Map<string, number>();
let erasures = 0;

/** Names a conversation, or without `id` an owner. */
export function holderOf(owner: string | undefined, id?: string): string {
  return digest(JSON.stringify(id === undefined ? [owner] : [owner ?? null, id]));
}

export function claimFor(owner: string | undefined, conversations: readonly string[], ttlMs?: number): Claim {
  const holders = owner === undefined ? conversations : [...conversations, holderOf(owner)];
  return {
    holders,
    erasuresBefore: erasures,
    ttlMs,
    expiresAt: ttlMs === undefined ? Infinity : sweepTime(Date.now(), ttlMs),
  };
}

export function voidClaimsOf(holder: string): void {
  lastErasures.delete(holder);
  lastErasures.set(holder, ++erasures);
  for (const oldest of lastErasures.keys()) {
    if (lastErasures.size <= REMEMBERED) break;
    lastErasures.delete(oldest);
  }
}

export function isVoid(claim: Claim | undefined): boolean {
  if (claim === undefined) return false;
  const { holders, erasuresBefore, expiresAt } = claim;
  if (expiresAt < Infinity && expiresAt <= Date.now()) return true;
  return erasuresBefore < erasures && holders.some((holder) => (lastErasures.get(holder) ?? 0) > erasuresBefore);
}
