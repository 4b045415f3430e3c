import { existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { packageFile, root, run } from "../shell";
import { drawChart } from "./chart";
import type { Samples } from "./compare";

export interface Result {
  text: string;
  samples?: Samples;
}

const folder = join(root, ".cache/bench");
const CHARTED_MODEL = "qwen3-4b-shape";
const CHART_HEADING = "Qwen3-4B's shape in Q4_K_M, with random weights, on 2 CPU cores";

export function record(name: string, result: Result): void {
  mkdirSync(folder, { recursive: true });
  writeFileSync(join(folder, `${name}.json`), JSON.stringify(result));
}

function recorded(name: string): Result | undefined {
  const path = join(folder, `${name}.json`);
  return existsSync(path) ? JSON.parse(readFileSync(path, "utf8")) : undefined;
}

/** Puts the latest results between their markers in docs/benchmarks.md, and redraws the chart. */
export function publish(): void {
  const page = join(root, "docs/benchmarks.md");
  const fill = (section: string, name: string): string => {
    const text = recorded(name)?.text;
    return text ? `<!-- ${name} -->\n${text}\n<!-- end -->` : section;
  };
  writeFileSync(page, readFileSync(page, "utf8").replace(/<!-- (\S+ [^>]+) -->.*?<!-- end -->/gs, fill));
  run(process.execPath, [packageFile("@biomejs/biome", "bin/biome"), "format", "--write", page]);
  const chart = drawChart(CHART_HEADING, (scenario) => recorded(`${scenario} ${CHARTED_MODEL}`)?.samples);
  if (chart) writeFileSync(join(root, "docs/benchmarks.svg"), chart);
}
