/** Passes text through up to the first stop string, holding back only what may be the start of one. */
export class StopStrings {
  #held = "";
  /** The stop string that has come. */
  found: string | undefined;

  constructor(private readonly stops: readonly string[]) {}

  get stopped(): boolean {
    return this.found !== undefined;
  }

  /** Returns the text that is now certain to be part of the reply. */
  push(piece: string): string {
    if (this.stops.length === 0) return piece;
    const text = this.#held + piece;
    [this.found] = this.stops.filter((stop) => text.includes(stop)).sort((a, b) => text.indexOf(a) - text.indexOf(b));
    let end = this.found === undefined ? 0 : text.indexOf(this.found);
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
