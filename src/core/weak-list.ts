/** A set that can be gone through, and that keeps none of its items alive. */
export class WeakList<Item extends object> {
  readonly #references = new Set<WeakRef<Item>>();
  readonly #collected = new FinalizationRegistry<WeakRef<Item>>((reference) => this.#references.delete(reference));

  add(item: Item): void {
    const reference = new WeakRef(item);
    this.#references.add(reference);
    this.#collected.register(item, reference);
  }

  items(): Item[] {
    return [...this.#references].flatMap((reference) => reference.deref() ?? []);
  }
}
