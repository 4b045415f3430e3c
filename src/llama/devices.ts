import type { Device } from "../../binding/addon";
import { addon } from "../../binding/load";
import { KvchatError } from "../core/errors";

export { addonPath, packageRoot, platformName } from "../../binding/load";

export type Gpu = "cuda" | "metal" | "vulkan";
export const GPUS: readonly Gpu[] = ["cuda", "metal", "vulkan"];

const BACKEND_NAMES: Record<Gpu, RegExp> = { cuda: /^cuda/i, metal: /^(mtl|metal)/i, vulkan: /^vulkan/i };

/** The devices that this build can compute on. */
export function devices(): Device[] {
  return addon().devices();
}

export function isDeviceOf(gpu: Gpu, { isGpu, backend }: Device): boolean {
  return isGpu && BACKEND_NAMES[gpu].test(backend);
}

/** Whether layers go on a GPU. One that is asked for, by kind or by a number of layers, must be there. */
export function usesGpu(gpu: Gpu | false | undefined, gpuLayers: number | undefined): boolean {
  if (gpu === false || gpuLayers === 0) return false;
  if (devices().some((device) => (gpu ? isDeviceOf(gpu, device) : device.isGpu))) return true;
  if (gpu === undefined && gpuLayers === undefined) return false;
  const build = `Run "npx kvchat build --gpu ${gpu ?? GPUS.join("|")}" where its toolkit and driver are installed`;
  const advice = `${build}. "npx kvchat doctor" says why an installed back end is not in use`;
  throw new KvchatError("UNSUPPORTED", `This build of kvchat finds no ${gpu ?? "GPU"} device. ${advice}.`);
}

/** The CPU's features as this build uses them, and whether kvchat's own kernels run on it. */
export function cpuSupport(): { features: string[]; attentionKernel: boolean; matrixKernel: boolean } {
  const features = addon().cpuFeatures();
  const has = (feature: string): boolean => features.includes(feature);
  return { features, attentionKernel: has("AVX2") || has("NEON"), matrixKernel: has("AVX2") && !has("AMX_INT8") };
}
