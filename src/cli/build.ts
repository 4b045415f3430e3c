import { join } from "node:path";
import { parseArgs } from "node:util";
import { expectOneOf } from "../core/checks";
import { compileAddon, GPU_BUILDS, settingsFor } from "../llama/build/compile";
import { requireToolchain } from "../llama/build/toolchain";
import { GPUS, packageRoot } from "../llama/devices";
import { note } from "./terminal";

export const usage: string = `Usage: kvchat build [--gpu ${GPUS.join("|")}] [--define NAME=VALUE]

Compiles the addon for this machine from the source in the package, with no network.
It then takes the place of the prebuilt binary. --define passes a setting to CMake.`;

export async function run(args: string[]): Promise<void> {
  const options = { gpu: { type: "string" }, define: { type: "string", multiple: true } } as const;
  const { values } = parseArgs({ args, options });
  const gpu = values.gpu === undefined ? undefined : expectOneOf(values.gpu.toLowerCase(), "--gpu", GPUS);
  requireToolchain(gpu && GPU_BUILDS[gpu].tools);
  const chosen = gpu ?? (process.platform === "darwin" ? "metal" : undefined);
  const defined = (values.define ?? []).map((setting) => setting.split(/=(.*)/s));
  const root = packageRoot()!;
  compileAddon(root, join(root, "build"), { ...settingsFor(chosen), ...Object.fromEntries(defined) });
  note('Built. "kvchat doctor" shows what it finds.');
}
