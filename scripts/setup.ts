import { rmSync } from "node:fs";
import { availableParallelism } from "node:os";
import { join } from "node:path";
import { announce, packageFile, root, run } from "./shell";
import { whenChanged } from "./stamp";
import { requireToolchain } from "./toolchain";
import { vendorLlamaCpp } from "./vendor";

const inRoot = (...paths: string[]): string[] => paths.map((path) => join(root, path));

function buildAddon(): void {
  const inputs = inRoot("CMakeLists.txt", "cmake", "native", "vendor/llama.cpp/.git/kvchat.stamp");
  whenChanged(join(root, "build/addon.stamp"), inputs, () => {
    announce("building the addon (minutes the first time)");
    const cmakeJs = packageFile("cmake-js", "bin/cmake-js");
    run(process.execPath, [cmakeJs, "build", "--log-level=warn", `--parallel=${availableParallelism()}`]);
  });
}

function compileTypeScript(): void {
  whenChanged(join(root, "dist/source.stamp"), inRoot("tsconfig.json", "binding", "src"), () => {
    announce("compiling TypeScript");
    rmSync(join(root, "dist"), { recursive: true, force: true });
    run(process.execPath, [packageFile("typescript", "bin/tsc")]);
  });
}

try {
  requireToolchain();
  vendorLlamaCpp();
  buildAddon();
  compileTypeScript();
} catch (error) {
  announce((error as Error).message);
  process.exitCode = 1;
}
