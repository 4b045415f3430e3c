// Whether the kernels, together, change a real model's predictions more than llama.cpp's own options do.
import { spawnSync } from "node:child_process";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { realSizeModel } from "../bench/models";
import { stockTool, withKernels } from "../llama-tools";
import { vendored } from "../vendor";

/** Batches of a warm turn's size, far enough into the text for attention to count. */
const SETTINGS = ["-f", join(vendored, "docs/build.md"), "-c", "1024", "--chunks", "4", "-ub", "32"];

export async function checkDivergence(): Promise<boolean> {
  const model = await realSizeModel();
  const folder = mkdtempSync(join(tmpdir(), "kvchat-"));
  const perplexity = (flags: string[], env: NodeJS.ProcessEnv = {}): string => {
    const args = ["-m", model, ...SETTINGS, "--kl-divergence-base", join(folder, "logits"), ...flags];
    const options = { env: { ...process.env, ...env }, encoding: "utf8" } as const;
    const { status, stdout, stderr } = spawnSync(stockTool("llama-perplexity"), args, options);
    if (status !== 0) throw new Error(stderr);
    return stdout + stderr;
  };
  const divergence = (name: string, flags: string[], env?: NodeJS.ProcessEnv): { mean: number; error: number } => {
    const output = perplexity(["--kl-divergence", ...flags], env);
    const [, mean, error] = /Mean +KLD: +([\d.]+) ± +([\d.]+)/.exec(output) ?? [];
    console.log(`${name}: KL divergence ${mean} ± ${error} from llama.cpp's default`);
    return { mean: Number(mean), error: Number(error) };
  };
  try {
    perplexity([]);
    const ours = divergence("kvchat", [], withKernels());
    const theirs = divergence("llama.cpp --no-repack", ["--no-repack"]);
    // Any change in the order of sums redraws the rounding of later layers, so both figures are samples.
    return ours.mean - theirs.mean <= 2 * Math.hypot(ours.error, theirs.error);
  } finally {
    rmSync(folder, { recursive: true });
  }
}
