import { execFileSync, spawnSync } from "node:child_process";
import { existsSync, mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { availableParallelism } from "node:os";
import { join } from "node:path";
import { KvchatError } from "../../core/errors";
import { GPUS, type Gpu } from "../devices";
import { requireToolchain } from "./toolchain";

export const GPU_BUILDS: Record<Gpu, { option: string; tools: Record<string, string[]> }> = {
  cuda: { option: "GGML_CUDA", tools: { "the CUDA toolkit (nvcc)": [process.env.CUDACXX ?? "nvcc"] } },
  metal: { option: "GGML_METAL", tools: { "Xcode's tools, on macOS": ["xcrun"] } },
  vulkan: { option: "GGML_VULKAN", tools: { "the Vulkan SDK (glslc)": ["glslc"] } },
};

/** CUDA and Vulkan become libraries beside the addon, which then still loads where their driver is missing. */
export function settingsFor(gpu: Gpu | undefined): Record<string, string> {
  const backends = Object.fromEntries(GPUS.map((each) => [GPU_BUILDS[each].option, each === gpu ? "ON" : "OFF"]));
  if (gpu === undefined || gpu === "metal") return backends;
  // Without a GPU to ask, ggml builds for all the usual ones, which takes several times as long.
  const hasCard = gpu === "cuda" && spawnSync("nvidia-smi", ["-L"]).status === 0;
  const portable = { KVCHAT_PORTABLE: "ON", CMAKE_INSTALL_RPATH_USE_LINK_PATH: "ON" };
  return { ...backends, ...portable, ...(hasCard && { CMAKE_CUDA_ARCHITECTURES: "native" }) };
}

/** Builds the package at `root` into `out`/Release, with these CMake settings. It needs no network. */
export function compileAddon(root: string, out: string, settings: Record<string, string> = {}): void {
  requireToolchain();
  const vendor = join(root, "vendor");
  const run = (command: string, args: string[], cwd: string): unknown =>
    execFileSync(command, args, { cwd, stdio: ["ignore", 2, 2] });
  try {
    // The published package carries llama.cpp and XGrammar packed, at a fifth of the size.
    if (!existsSync(join(vendor, "llama.cpp/CMakeLists.txt")))
      run("cmake", ["-E", "tar", "xzf", "sources.tgz"], vendor);
    const definitions = Object.entries(settings).map(([name, value]) => `--CD${name}=${value}`);
    forgetOtherSettings(out, definitions.join("\n"));
    // ggml refuses Microsoft's own compiler for Arm.
    const toolset = process.platform === "win32" && process.arch === "arm64" ? ["--toolset=ClangCL"] : [];
    for (const step of ["configure", "build"]) {
      const args = [step, "--log-level=warn", `--out=${out}`, `--parallel=${availableParallelism()}`, ...toolset];
      run(process.execPath, [require.resolve("cmake-js/bin/cmake-js"), ...args, ...definitions], root);
    }
  } catch (cause) {
    throw new KvchatError("NATIVE_FAILURE", "The addon did not build; the compiler's messages are above", { cause });
  }
}

/** CMake would keep an earlier build's settings, and the addon would load the back ends that it left. */
function forgetOtherSettings(out: string, settings: string): void {
  const note = join(out, "settings.txt");
  if (existsSync(note) && readFileSync(note, "utf8") === settings) return;
  for (const name of ["CMakeCache.txt", "Release"]) rmSync(join(out, name), { recursive: true, force: true });
  mkdirSync(out, { recursive: true });
  writeFileSync(note, settings);
}
