import { execFileSync } from "node:child_process";
import { existsSync } from "node:fs";
import { availableParallelism } from "node:os";
import { join } from "node:path";
import { KvchatError } from "../../core/errors";
import type { Gpu } from "../devices";
import { requireToolchain } from "./toolchain";

export const GPU_BUILDS: Record<Gpu, { option: string; tools: Record<string, string[]> }> = {
  cuda: { option: "GGML_CUDA", tools: { "the CUDA toolkit (nvcc)": [process.env.CUDACXX ?? "nvcc"] } },
  metal: { option: "GGML_METAL", tools: { "Xcode's tools, on macOS": ["xcrun"] } },
  vulkan: { option: "GGML_VULKAN", tools: { "the Vulkan SDK (glslc)": ["glslc"] } },
};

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
    // `build` alone would keep the settings of an earlier run.
    for (const step of ["configure", "build"]) {
      const args = [step, "--log-level=warn", `--out=${out}`, `--parallel=${availableParallelism()}`, ...definitions];
      run(process.execPath, [require.resolve("cmake-js/bin/cmake-js"), ...args], root);
    }
  } catch (cause) {
    throw new KvchatError("NATIVE_FAILURE", "The addon did not build; the compiler's messages are above", { cause });
  }
}
