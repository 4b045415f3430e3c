import { basename } from "node:path";
import { parseArgs } from "node:util";
import { addon, addonPath, platformName } from "../../binding/load";
import { devices } from "../native/devices";
import { defaultThreads } from "../native/threads";
import { megabytes, printFields } from "./terminal";

export const usage: string =
  "Usage: kvchat doctor\n\nShows the binary, CPU variant, devices and threads that kvchat would use.";

export async function run(args: string[]): Promise<void> {
  parseArgs({ args });
  printFields([
    ["Platform", `${platformName()}, Node ${process.versions.node}`],
    ["Binary", addonPath()],
  ]);
  const features = addon().cpuFeatures();
  const { sharedObjects } = process.report.getReport() as { sharedObjects: string[] };
  const variant = sharedObjects.map((path) => /ggml-cpu-(.+)\.\w+$/.exec(basename(path))?.[1]).find(Boolean);
  printFields([
    ["CPU variant", variant ?? "built for this machine"],
    ["Features", features.join(" ")],
    [
      "Attention",
      features.some((name) => /^(AVX2|NEON)$/.test(name))
        ? "kvchat's kernel"
        : "llama.cpp's own (the kernel needs AVX2 or NEON)",
    ],
    ["Threads", String(defaultThreads())],
    ...devices().map(({ backend, description, freeBytes }): [string, string] => [
      "Device",
      `${backend}: ${description}, ${megabytes(freeBytes)} free`,
    ]),
  ]);
}
