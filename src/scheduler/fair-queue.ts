/** First come, first served within an owner; owners take turns, so none can starve another. */
export class FairQueue<T> {
  readonly #lines = new Map<string | undefined, Set<T>>();
  size = 0;

  constructor(private readonly ownerOf: (item: T) => string | undefined) {}

  add(item: T): void {
    const owner = this.ownerOf(item);
    this.#lines.set(owner, (this.#lines.get(owner) ?? new Set()).add(item));
    this.size++;
  }

  /** The item's owner goes to the back, unless an earlier item of the owner's is still waiting. */
  remove(item: T): void {
    const owner = this.ownerOf(item);
    const line = this.#lines.get(owner);
    const [first] = line ?? [];
    if (!line?.delete(item)) return;
    this.size--;
    if (item !== first) return;
    this.#lines.delete(owner);
    if (line.size > 0) this.#lines.set(owner, line);
  }

  *[Symbol.iterator](): Iterator<T> {
    for (const line of this.#lines.values()) yield* line;
  }
}
