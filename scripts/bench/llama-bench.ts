import { execFileSync } from "node:child_process";
import { stockTool } from "../llama-tools";
import { median } from "./statistics";

export interface Cell {
  depth: number;
  /** Tokens in the batch. */
  batch: number;
  samples: number[];
}

export function llamaBench(model: string, threads: number, args: string[], env: NodeJS.ProcessEnv = {}): Cell[] {
  const flags = ["-m", model, "-t", String(threads), "-o", "json", ...args];
  const output = execFileSync(stockTool("llama-bench"), flags, {
    encoding: "utf8",
    stdio: "pipe",
    env: { ...process.env, ...env },
  });
  const rows: { n_depth: number; n_prompt: number; samples_ts: number[] }[] = JSON.parse(output);
  return rows.map((row) => ({ depth: row.n_depth, batch: row.n_prompt || 1, samples: row.samples_ts }));
}

export function plainDecodeSpeed(model: string, threads: number): number {
  return median(llamaBench(model, threads, ["-p", "0", "-n", "128", "-r", "2"])[0]!.samples);
}
