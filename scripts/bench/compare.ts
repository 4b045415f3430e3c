import { execSync } from "node:child_process";
import { existsSync, mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { stockTool } from "../llama-tools";
import { announce, capture } from "../shell";
import { plainDecodeSpeed } from "./llama-bench";
import { type Figures, scenarios } from "./scenarios";
import { table, withSpread } from "./statistics";

export interface Plan {
  model: string;
  threads: number;
  runs: number;
  only: RegExp;
}

/** For each contender and figure, the value in each run. */
export type Samples = Record<string, Record<string, number[]>>;

function trial(scenario: string, name: string, { model, threads }: Plan): Figures {
  if (name === "llama-bench") return { "greedy, tokens/s": plainDecodeSpeed(model, threads) };
  const { setup: own, phases } = scenarios[scenario]!;
  const folder = mkdtempSync(join(tmpdir(), "kvchat-bench-"));
  const setup = { model, threads, contextSize: 4096, ...own, ...(own?.folder !== undefined && { folder }) };
  const run = (_: unknown, phase: number): Figures => {
    const args = ["--import", "tsx", join(__dirname, "trial.ts"), JSON.stringify({ scenario, name, phase, setup })];
    return JSON.parse(capture(process.execPath, args).split("\n").at(-1)!);
  };
  try {
    return Object.assign({}, ...phases.map(run));
  } finally {
    rmSync(folder, { recursive: true });
  }
}

export function installPeers(): void {
  const peers = join(__dirname, "peers");
  if (!existsSync(join(peers, "node_modules")))
    execSync("npm install --ignore-scripts --no-package-lock", { cwd: peers, stdio: ["ignore", 2, 2] });
  stockTool("llama-server");
}

/** Contenders take turns within each run, so that a noisy spell hits them alike. */
export function compare(scenario: string, plan: Plan): { text: string; samples: Samples } {
  installPeers();
  const samples: Samples = {};
  for (let run = 1; run <= plan.runs; run++) {
    for (const name of scenarios[scenario]!.contenders.filter((each) => plan.only.test(each))) {
      announce(`${scenario}, run ${run} of ${plan.runs}: ${name}`);
      const own = samples[name] ?? {};
      for (const [figure, value] of Object.entries(trial(scenario, name, plan)))
        own[figure] = [...(own[figure] ?? []), value];
      samples[name] = own;
    }
  }
  const figures = Object.keys(Object.values(samples)[0]!);
  const rows = Object.entries(samples).map(([name, own]) => [
    name,
    ...figures.map((figure) => (own[figure] ? withSpread(own[figure]) : "")),
  ]);
  return { text: table([`${plan.runs} runs`, ...figures], rows), samples };
}
