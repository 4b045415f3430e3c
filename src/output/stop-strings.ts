/** Passes text through up to the first stop string, holding back only what may be the start of one. */
export class StopStrings {
  #held = "";
  stopped = false;

  constructor(private readonly stops: readonly string[]) {}

  /** Returns the text that is now certain to be part of the reply. */
  push(piece: string): string {
    if (this.stops.length === 0) return piece;
    const text = this.#held + piece;
    const found = this.stops.map((stop) => text.indexOf(stop)).filter((index) => index >= 0);
    this.stopped = found.length > 0;
    let end = this.stopped ? Math.min(...found) : 0;
    while (!this.stopped && end < text.length && !this.stops.some((stop) => stop.startsWith(text.slice(end)))) end++;
    this.#held = this.stopped ? "" : text.slice(end);
    return text.slice(0, end);
  }

  /** What was held back, once nothing more will come. */
  flush(): string {
    const held = this.#held;
    this.#held = "";
    return held;
  }
}
