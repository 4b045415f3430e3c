import { readdirSync } from "node:fs";
import { dirname, join } from "node:path";
import { addon, addonPath, gpuPackages } from "../../binding/load";
import { devices, GPUS, type Gpu, isDeviceOf } from "./devices";

const DRIVERS: Record<Gpu, string> = {
  cuda: "NVIDIA's driver, and the CUDA runtime and cuBLAS of the version that it was built with",
  vulkan: "the Vulkan loader and a driver for the GPU",
  metal: "macOS 13.3 or later",
};

/** For each GPU back end that is installed but offers no device, the reason. */
export function idleBackends(): { gpu: Gpu; reason: string }[] {
  const packages = gpuPackages();
  const folders = [dirname(addonPath()), ...packages.filter(({ isUsable }) => isUsable).map(({ folder }) => folder)];
  const files = folders.flatMap((folder) => readdirSync(folder).map((name) => join(folder, name)));
  return GPUS.filter((gpu) => !devices().some((device) => isDeviceOf(gpu, device))).flatMap((gpu) => {
    const library = files.find((path) => new RegExp(`ggml-${gpu}\\.(so|dll)$`).test(path));
    const stale = packages.find(({ name, isUsable }) => name.includes(gpu) && !isUsable);
    if (library) return { gpu, reason: `${whyIdle(library)}. It needs ${DRIVERS[gpu]}` };
    return stale ? { gpu, reason: `${stale.name} is of another version than kvchat. Install the same one` } : [];
  });
}

/** ggml passes over a library that does not load in silence, so this loads it again to get the system's message. */
function whyIdle(library: string): string {
  try {
    process.dlopen({ exports: {} }, library);
  } catch (error) {
    const { message } = error as Error;
    // Node says this of a library that loaded and is no addon.
    if (!message.includes("did not self-register")) return `It does not load (${message.replace(/\s+/g, " ")})`;
  }
  const log = addon().startupErrors();
  return `It loads, and finds no device${log && ` (${log.replace(/\s+/g, " ")})`}`;
}
