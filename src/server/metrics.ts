import type { EngineStats } from "../engines/local/local-engine";

export const METRICS_TYPE = "text/plain; version=0.0.4";
const FIRST_TOKEN_BUCKETS = [0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, Infinity];

/** The server's figures in Prometheus's text format. */
export class Metrics {
  readonly #buckets = FIRST_TOKEN_BUCKETS.map(() => 0);
  #seconds = 0;

  observeFirstToken(seconds: number): void {
    this.#seconds += seconds;
    for (const [index, bound] of FIRST_TOKEN_BUCKETS.entries()) if (seconds <= bound) this.#buckets[index]!++;
  }

  render({ hits, usage, bytes, active, queued }: EngineStats): string {
    const labelled = (label: string, values: object): [string, number][] =>
      Object.entries(values).map(([name, value]) => [`{${label}="${name}"}`, value]);
    const buckets = FIRST_TOKEN_BUCKETS.map((bound, index): [string, number] => [
      `_bucket{le="${bound === Infinity ? "+Inf" : bound}"}`,
      this.#buckets[index]!,
    ]);
    const tokens = { cached: usage.cachedTokens, evaluated: usage.evaluatedTokens, generated: usage.generatedTokens };
    const families: [name: string, type: string, help: string, samples: [string, number][]][] = [
      ["cache_hits_total", "counter", "Requests by the tier that they resumed from", labelled("tier", hits)],
      ["tokens_total", "counter", "Tokens reused, evaluated and generated", labelled("kind", tokens)],
      ["cache_bytes", "gauge", "KV state held", labelled("tier", bytes)],
      ["active_requests", "gauge", "Requests being evaluated", [["", active]]],
      ["queued_requests", "gauge", "Requests waiting for a sequence", [["", queued]]],
      [
        "first_token_seconds",
        "histogram",
        "Time to the first token",
        [...buckets, ["_sum", this.#seconds], ["_count", this.#buckets.at(-1)!]],
      ],
      ["resident_bytes", "gauge", "The process's resident memory", [["", process.memoryUsage.rss()]]],
    ];
    const lines = families.flatMap(([name, type, help, samples]) => [
      `# HELP kvchat_${name} ${help}`,
      `# TYPE kvchat_${name} ${type}`,
      ...samples.map(([suffix, value]) => `kvchat_${name}${suffix} ${value}`),
    ]);
    return `${lines.join("\n")}\n`;
  }
}
