interface Pace {
  milliseconds: number;
  /** Below this many tokens, a batch spends its time reading weights. */
  minTokens: number;
}

/** Nobody is waiting for a token: only a newcomer can be delayed. */
export const ALONE: Pace = { milliseconds: 300, minTokens: 64 };
/** Others are streaming, or a real request may come at any moment. */
export const SHARED: Pace = { milliseconds: 50, minTokens: 16 };

const GRAIN = 16;

/** Sizes the chunks of a prefill by time, from the speed of the last ones. */
export class Pacer {
  #tokensPerMillisecond = 0;

  record(tokens: number, milliseconds: number): void {
    if (tokens < GRAIN) return;
    const speed = tokens / milliseconds;
    this.#tokensPerMillisecond = (speed + (this.#tokensPerMillisecond || speed)) / 2;
  }

  /** How long evaluating would take; before anything is known, at a laptop's pace. */
  estimate(tokens: number): number {
    return tokens / (this.#tokensPerMillisecond || 0.2);
  }

  /** Splits one batch of at most `room` tokens among prefills that have `pending` tokens to go. */
  share(pending: readonly number[], pace: Pace, room: number): number[] {
    const inTime = Math.floor((pace.milliseconds * this.#tokensPerMillisecond) / GRAIN) * GRAIN;
    const paced = Math.max(pace.minTokens, inTime);
    const total = pending.reduce((sum, tokens) => sum + tokens, 0);
    // A small remainder would cost a whole pass over the weights.
    let budget = Math.min(room, Math.max(pending.length, total <= paced * 1.5 ? total : paced));
    const shares = pending.map(() => 0);
    const shortestFirst = [...pending.entries()].sort(([, a], [, b]) => a - b);
    shortestFirst.forEach(([index, tokens], served) => {
      shares[index] = Math.min(tokens, Math.floor(budget / (pending.length - served)));
      budget -= shares[index];
    });
    return shares;
  }
}
