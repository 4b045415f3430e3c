const MEMORY = 0.9;
const PRIOR_WEIGHT = 3;

type Tally = { right: number; tried: number };

/** How often one reply's guesses have lately been right. Guesses with the same prior share a tally. */
export class Tallies {
  readonly #byPrior = new Map<number, Tally>();

  /** The chance that a guess with any of these priors is right, if those before it are. */
  chance(...priors: number[]): number {
    const sum = (field: keyof Tally): number => priors.reduce((total, prior) => total + this.#of(prior)[field], 0);
    return sum("right") / sum("tried");
  }

  /** The first `hits` of the guesses with these priors were right, and the next one, if any, was wrong. */
  record(priors: readonly number[], hits: number): void {
    const judged = priors.slice(0, hits + 1).map((prior) => this.#of(prior));
    for (const tally of new Set(judged))
      Object.assign(tally, { right: MEMORY * tally.right, tried: MEMORY * tally.tried });
    for (const [index, tally] of judged.entries()) {
      tally.tried++;
      if (index < hits) tally.right++;
    }
  }

  #of(prior: number): Tally {
    const tally = this.#byPrior.get(prior) ?? { right: prior * PRIOR_WEIGHT, tried: PRIOR_WEIGHT };
    this.#byPrior.set(prior, tally);
    return tally;
  }
}
