import { KvchatError } from "../../core/errors";
import { following } from "../../core/signals";

export interface Seat {
  /** Follows the turn's own signal, and is also aborted if the turn loses its seat. */
  readonly signal: AbortSignal;
  /** Set with the reply's first event, after which the seat is safe. */
  hasBegun: boolean;
  unseat(): void;
}

/** Bounds the turns that run or wait. One owner may take all the room, but gives it up as others come. */
export class WaitingRoom {
  readonly #seats = new Map<string | undefined, Set<Seat>>();
  #size = 0;

  constructor(
    private readonly running: number,
    private readonly maxQueue: number,
  ) {}

  async admit<T>(
    owner: string | undefined,
    signal: AbortSignal | undefined,
    turn: (seat: Seat) => Promise<T>,
  ): Promise<T> {
    if (this.#size >= this.running + this.maxQueue) this.#makeRoomFor(owner);
    const { controller, release } = following(signal);
    const leave = (): void => {
      const seats = this.#seats.get(owner);
      if (seats?.delete(seat)) this.#size--;
      if (seats?.size === 0) this.#seats.delete(owner);
    };
    let isUnseated = false;
    const unseat = (): void => {
      isUnseated = true;
      leave();
      controller.abort();
    };
    const seat = { signal: controller.signal, hasBegun: false, unseat };
    this.#seats.set(owner, (this.#seats.get(owner) ?? new Set()).add(seat));
    this.#size++;
    try {
      const result = await turn(seat);
      if (isUnseated) throw this.#full();
      return result;
    } finally {
      leave();
      release();
    }
  }

  /** Unseats the newest turn of the owner with the most, unless that would only swap the two owners' shares. */
  #makeRoomFor(owner: string | undefined): void {
    const largest = [...this.#seats.values()].reduce((a, b) => (b.size > a.size ? b : a));
    const newest = [...largest].findLast(({ hasBegun }) => !hasBegun);
    if (!newest || largest.size < (this.#seats.get(owner)?.size ?? 0) + 2) throw this.#full();
    newest.unseat();
  }

  #full(): KvchatError {
    return new KvchatError("QUEUE_FULL", `${this.maxQueue} turns are already waiting. Retry later or raise maxQueue.`);
  }
}
