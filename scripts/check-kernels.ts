// Checks the CPU kernels against ggml's reference path (Linux). Usage: check:kernels [variant…] [divergence]
// Cached and cold logits come from the same kernels, so the other tests cannot see a kernel's errors.
import { readFileSync } from "node:fs";
import { checkDivergence } from "./kernel-checks/divergence";
import { checkOperators, variants } from "./kernel-checks/operators";
import { announce } from "./shell";

async function main(names: string[]): Promise<void> {
  const known = [...Object.keys(variants), "divergence"];
  const features = readFileSync("/proc/cpuinfo", "utf8").split(/\s+/);
  for (const name of names.length > 0 ? names : known) {
    if (!known.includes(name)) throw new Error(`Expected one of ${known.join(", ")}, but received ${name}`);
    const variant = variants[name];
    if (variant?.needs && !features.includes(variant.needs)) {
      announce(`${name} skipped: this processor cannot run it`);
      continue;
    }
    const passed = variant ? checkOperators(name, variant) : await checkDivergence();
    if (!passed) process.exitCode = 1;
    announce(`${name} ${passed ? "passed" : "FAILED"}`);
  }
}

void main(process.argv.slice(2));
