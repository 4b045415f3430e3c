import { Alarm } from "./alarm";
import { type Claim, isVoid } from "./claims";
import { Lru } from "./lru";
import { WeakList } from "./weak-list";

const memos = new WeakList<Memo<unknown>>();
const expiry = new Alarm(purgeMemos);

/** Drops void entries from every memo in the process. */
export function purgeMemos(): void {
  for (const memo of memos.items()) memo.purge();
}

/** Remembers what was worked out from users' text, within a byte budget and for as long as a claim on it holds. */
export class Memo<Value> {
  readonly #entries: Lru<string, { readonly value: Value; claim: Claim | undefined }>;

  constructor(budget: number) {
    this.#entries = new Lru(budget);
    memos.add(this);
  }

  /** The entry passes to `claim`, since whoever has the key has the text. */
  get(key: string, claim: Claim | undefined): Value | undefined {
    const entry = this.#entries.get(key);
    if (entry && entry.claim !== claim && !isVoid(claim)) entry.claim = claim;
    expiry.set(entry?.claim?.expiresAt);
    return entry?.value;
  }

  add(key: string, value: Value, bytes: number, claim: Claim | undefined): void {
    if (isVoid(claim)) return;
    this.#entries.add(key, { value, claim }, bytes);
    this.#entries.trim();
    expiry.set(claim?.expiresAt);
  }

  purge(): void {
    for (const [key, { claim }] of this.#entries) {
      if (isVoid(claim)) this.#entries.delete(key);
      else expiry.set(claim?.expiresAt);
    }
  }
}
