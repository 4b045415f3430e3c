import { existsSync } from "node:fs";
import { availableParallelism } from "node:os";
import { join } from "node:path";
import { digest } from "../src/core/digest";
import pin from "../vendor/pin.json";
import { announce, capture, root, run } from "./shell";
import { vendored } from "./vendor";

const folder = join(root, ".cache", `llama.cpp-${pin.tree.slice(0, 8)}`);
const stockOptions = process.env.KVCHAT_STOCK_OPTIONS?.split(" ") ?? [];
const optionsName = stockOptions.length > 0 ? digest(...stockOptions).slice(0, 8) : "host";

/** Builds targets of a llama.cpp tree with its default options, and returns the folder of the binaries. */
export function buildLlamaCpp(source: string, name: string, targets: string[], options: string[] = []): string {
  const build = join(folder, name);
  if (!existsSync(join(build, "cmake_install.cmake"))) {
    announce(`configuring llama.cpp (${name})`);
    const quietAndOffline = ["-DLLAMA_ALL_WARNINGS=OFF", "-DLLAMA_OPENSSL=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF"];
    capture("cmake", ["-S", source, "-B", build, "-DCMAKE_BUILD_TYPE=Release", ...quietAndOffline, ...options]);
  }
  announce(`building ${targets.join(", ")} (${name})`);
  run("cmake", ["--build", build, "--parallel", String(availableParallelism()), "--target", ...targets]);
  return join(build, "bin");
}

/** One of llama.cpp's programs, built from the pinned tree without our patches, with any KVCHAT_STOCK_OPTIONS. */
export function stockTool(name: string): string {
  const source = join(folder, "source");
  const build = stockOptions.length > 0 ? `stock-${optionsName}` : "stock";
  const tool = join(folder, build, "bin", name);
  if (existsSync(tool)) return tool;
  if (!existsSync(source)) capture("git", ["clone", vendored, source]);
  buildLlamaCpp(source, build, [name], stockOptions);
  return tool;
}

/** The environment in which a stock tool loads a ggml that has our kernels, built with the same options. */
export function withKernels(): NodeJS.ProcessEnv {
  const libraries = buildLlamaCpp(vendored, `kernels-${optionsName}`, ["ggml"], stockOptions);
  return { LD_LIBRARY_PATH: libraries, DYLD_LIBRARY_PATH: libraries };
}
