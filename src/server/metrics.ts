import type { EngineStats } from "../engines/local/local-engine";

export const METRICS_TYPE = "text/plain; version=0.0.4";
const FIRST_TOKEN_BUCKETS = [0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, Infinity];

type Sample = [suffix: string, value: number];

/** The server's figures in Prometheus's text format. */
export class Metrics {
  readonly #buckets = FIRST_TOKEN_BUCKETS.map((bound) => ({ bound, count: 0 }));
  readonly #totals = { _sum: 0, _count: 0 };

  observeFirstToken(seconds: number): void {
    this.#totals._sum += seconds;
    this.#totals._count++;
    for (const bucket of this.#buckets) if (seconds <= bucket.bound) bucket.count++;
  }

  render({ hits, usage, bytes, active, queued }: EngineStats): string {
    const labelled = (key: string, values: object): Sample[] =>
      Object.entries(values).map(([name, value]) => [`{${key}="${name}"}`, value]);
    const label = (bound: number): string => (bound === Infinity ? "+Inf" : String(bound));
    const buckets = this.#buckets.map(({ bound, count }): Sample => [`_bucket{le="${label(bound)}"}`, count]);
    const tokens = { cached: usage.cachedTokens, evaluated: usage.evaluatedTokens, generated: usage.generatedTokens };
    const families: [name: string, type: string, help: string, samples: Sample[]][] = [
      ["cache_hits_total", "counter", "Requests by the tier that they resumed from", labelled("tier", hits)],
      ["tokens_total", "counter", "Tokens reused, evaluated and generated", labelled("kind", tokens)],
      ["cache_bytes", "gauge", "KV state held", labelled("tier", bytes)],
      ["active_requests", "gauge", "Requests being evaluated", [["", active]]],
      ["queued_requests", "gauge", "Requests waiting for a sequence", [["", queued]]],
      ["first_token_seconds", "histogram", "Time to the first token", [...buckets, ...Object.entries(this.#totals)]],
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
