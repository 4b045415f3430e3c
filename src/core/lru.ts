/** About what a small object and its place in a map take. */
export const ENTRY_BYTES = 200;

/** A map with a byte budget that forgets its least recently used entries. */
export class Lru<Key, Value> {
  readonly #entries = new Map<Key, { value: Value; bytes: number }>();
  bytes = 0;

  constructor(public budget: number) {}

  get(key: Key): Value | undefined {
    const entry = this.#entries.get(key);
    if (entry === undefined) return undefined;
    this.#entries.delete(key);
    this.#entries.set(key, entry);
    return entry.value;
  }

  /** May exceed the budget until `trim` is called. */
  add(key: Key, value: Value, bytes: number): void {
    this.delete(key);
    this.#entries.set(key, { value, bytes });
    this.bytes += bytes;
  }

  has(key: Key): boolean {
    return this.#entries.has(key);
  }

  /** Keeps the entry's place. */
  resize(key: Key, bytes: number): void {
    const entry = this.#entries.get(key);
    if (entry === undefined) return;
    this.bytes += bytes - entry.bytes;
    entry.bytes = bytes;
  }

  /** The least recently used first. */
  *[Symbol.iterator](): Iterator<[Key, Value]> {
    for (const [key, { value }] of this.#entries) yield [key, value];
  }

  delete(key: Key): void {
    this.bytes -= this.#entries.get(key)?.bytes ?? 0;
    this.#entries.delete(key);
  }

  trim(onForget?: (value: Value) => void, budget: number = this.budget): void {
    if (this.bytes <= budget) return;
    for (const [key, { value }] of this.#entries) {
      this.delete(key);
      onForget?.(value);
      if (this.bytes <= budget) return;
    }
  }
}
