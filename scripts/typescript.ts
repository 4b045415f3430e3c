import { copyFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { announce, packageFile, root, run } from "./shell";
import { whenChanged } from "./stamp";

export function compileTypeScript(): void {
  const inputs = ["tsconfig.json", "binding", "src"].map((path) => join(root, path));
  whenChanged(join(root, "dist/source.stamp"), inputs, () => {
    announce("compiling TypeScript");
    rmSync(join(root, "dist"), { recursive: true, force: true });
    const asModule = join(root, "src/adapters/langchain.mts");
    copyFileSync(join(root, "src/adapters/langchain.ts"), asModule);
    try {
      run(process.execPath, [packageFile("typescript", "bin/tsc")]);
    } finally {
      rmSync(asModule);
    }
  });
}
