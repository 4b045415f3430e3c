import { existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { packageFile, root, run } from "../shell";
import type { Samples } from "./compare";
import { median, rounded } from "./statistics";

export interface Result {
  text: string;
  samples?: Samples;
}

const folder = join(root, ".cache/bench");
const CHARTED = [
  ["warm", "TTFT, ms", "Next turn of a 2,000-token chat"],
  ["overflow", "mean TTFT, ms", "Next turn once the window is full"],
  ["shared", "median TTFT, ms", "Four new chats with one system prompt"],
] as const;
const BARS = { kvchat: "#0969da", "node-llama-cpp": "#8c959f", "llama-server": "#8c959f" };

export function record(name: string, result: Result): void {
  mkdirSync(folder, { recursive: true });
  writeFileSync(join(folder, `${name}.json`), JSON.stringify(result));
}

function recorded(name: string): Result | undefined {
  const path = join(folder, `${name}.json`);
  return existsSync(path) ? JSON.parse(readFileSync(path, "utf8")) : undefined;
}

/** Puts the latest results between their markers in docs/benchmarks.md, and redraws the chart. */
export function publish(chartModel: string): void {
  const page = join(root, "docs/benchmarks.md");
  const fill = (section: string, name: string): string => {
    const text = recorded(name)?.text;
    return text ? `<!-- ${name} -->\n${text}\n<!-- end -->` : section;
  };
  writeFileSync(page, readFileSync(page, "utf8").replace(/<!-- (\S+ \S+) -->.*?<!-- end -->/gs, fill));
  run(process.execPath, [packageFile("@biomejs/biome", "bin/biome"), "format", "--write", page]);
  const groups = CHARTED.map(([scenario, figure, title]) => ({
    title,
    figure,
    samples: recorded(`${scenario} ${chartModel}`)?.samples,
  }));
  if (groups.some(({ samples }) => !samples)) return;

  const shapes = groups.flatMap(({ title, figure, samples }, group) => {
    const top = 58 + group * 96;
    const values = Object.keys(BARS).map((name) => median(samples![name]![figure]!));
    const bars = Object.entries(BARS).map(([name, colour], row) => {
      const [y, width] = [top + 10 + row * 21, Math.max(2, (400 * values[row]!) / Math.max(...values))];
      return `<text x="130" y="${y + 12}" text-anchor="end">${name}</text><rect x="138" y="${y}" width="${width.toFixed(0)}" height="15" fill="${colour}"/><text x="${(144 + width).toFixed(0)}" y="${y + 12}">${rounded(values[row]!)} ms</text>`;
    });
    return [`<text x="16" y="${top}" font-weight="bold">${title}</text>`, ...bars];
  });
  const heading = `<text x="16" y="26" font-size="15">Time to first token (shorter is better): ${chartModel}, 2 cores</text>`;
  const open =
    '<svg xmlns="http://www.w3.org/2000/svg" width="630" height="340" font-family="sans-serif" font-size="13" fill="#1f2328">';
  writeFileSync(
    join(root, "docs/benchmarks.svg"),
    `${[open, '<rect width="630" height="340" rx="6" fill="#fff"/>', heading, ...shapes, "</svg>"].join("\n")}\n`,
  );
}
