import { basename } from "node:path";
import { parseArgs } from "node:util";
import { idleBackends } from "../llama/backends";
import { addonPath, cpuSupport, devices, platformName } from "../llama/devices";
import { defaultThreads } from "../llama/threads";
import { megabytes, printFields } from "./terminal";

export const usage: string =
  "Usage: kvchat doctor\n\nShows the binary, CPU variant, kernels, devices and threads that kvchat would use.";

const OURS = "kvchat's kernel";

export async function run(args: string[]): Promise<void> {
  parseArgs({ args });
  printFields({ Platform: `${platformName()}, Node ${process.versions.node}`, Binary: addonPath() });
  const { features, attentionKernel, matrixKernel } = cpuSupport();
  // Bun and Deno may leave these out.
  const { sharedObjects = [] } = process.report.getReport() as { sharedObjects?: string[] };
  const variant = sharedObjects.map((path) => /ggml-cpu-(.+)\.\w+$/.exec(basename(path))?.[1]).find(Boolean);
  printFields({
    "CPU variant": variant ?? "not named",
    Features: features.join(" "),
    Attention: attentionKernel ? OURS : "llama.cpp's own (the kernel needs AVX2 or NEON)",
    Matrices: matrixKernel ? OURS : "llama.cpp's own (the kernel is for AVX2 or later, without AMX)",
    Threads: String(defaultThreads()),
  });
  for (const { backend, description, freeBytes } of devices())
    printFields({ Device: `${backend}: ${description}, ${megabytes(freeBytes)} free` });
  for (const { gpu, reason } of idleBackends()) printFields({ "Not in use": `${gpu}: ${reason}.` });
}
