import { readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { buildSync } from "esbuild";
import { announce, packageFile, root, run } from "./shell";
import { whenChanged } from "./stamp";

export function compileTypeScript(): void {
  const inputs = ["tsconfig.json", "scripts/typescript.ts", "binding", "src"].map((path) => join(root, path));
  whenChanged(join(root, "dist/source.stamp"), inputs, () => {
    announce("compiling TypeScript");
    rmSync(join(root, "dist"), { recursive: true, force: true });
    // These extend LangChain's classes, so they are built as modules too.
    const twins = ["langchain", "langchain-encoders"].map((name) => join(root, "src/adapters", name));
    for (const path of twins)
      writeFileSync(`${path}.mts`, readFileSync(`${path}.ts`, "utf8").replace("-encoders.js", "-encoders.mjs"));
    try {
      run(process.execPath, [packageFile("typescript", "bin/tsc")]);
    } finally {
      for (const path of twins) rmSync(`${path}.mts`);
    }
    inlineGgufLibrary();
  });
}

/** Installed, the library and what it depends on take 6 MB, of which kvchat uses one function. */
function inlineGgufLibrary(): void {
  const path = "src/models/convert/gguf-writer";
  buildSync({
    entryPoints: [join(root, `${path}.ts`)],
    outfile: join(root, `dist/${path}.js`),
    bundle: true,
    platform: "node",
    mainFields: ["module", "main"],
    external: ["../../core/files", "./numbers"],
  });
}
