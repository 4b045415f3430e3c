/** What one more token is taken to add to a step, as a share of it, until such a step has been timed. */
const PRIOR_COST = 0.06;
/** Each plain step moves the measured costs this far back to the prior, so that one bad reading is not final. */
const FORGIVENESS = 0.005;
/** A plain step is timed again after this many others, since steps slow down as a conversation grows. */
const STALE_AFTER = 48;

/** How long a step of one number of streams takes, with and without guesses. */
export class StepTimes {
  /** 0 until one has been timed. */
  plainMs = 0;
  /** By the number of guesses, in plain steps. */
  readonly #costs = new Map<number, number>();
  #sincePlain = Infinity;

  get needsPlainStep(): boolean {
    return this.#sincePlain >= STALE_AFTER;
  }

  /** Of a step with this many guesses, in plain steps. */
  cost(guesses: number): number {
    return guesses === 0 ? 1 : (this.#costs.get(guesses) ?? this.cost(guesses - 1) + PRIOR_COST);
  }

  record(guesses: number, milliseconds: number): void {
    this.#sincePlain = guesses === 0 ? 0 : this.#sincePlain + 1;
    if (guesses > 0) {
      const known = this.cost(guesses);
      // A step that the system held up says little about the next.
      const measured = Math.min(1.5 * known, Math.max(1, milliseconds / this.plainMs));
      this.#costs.set(guesses, known + (measured - known) * 0.2);
      return;
    }
    const weight = this.plainMs === 0 ? 1 : milliseconds < this.plainMs ? 0.3 : 0.2;
    this.plainMs += (Math.min(milliseconds, 2 * this.plainMs || Infinity) - this.plainMs) * weight;
    for (const [count, cost] of this.#costs)
      this.#costs.set(count, cost + (1 + PRIOR_COST * count - cost) * FORGIVENESS);
  }
}
