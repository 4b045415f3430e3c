import { join } from "node:path";
import { compileAddon } from "../src/llama/build/compile";
import { requireToolchain } from "../src/llama/build/toolchain";
import { announce, root } from "./shell";
import { whenChanged } from "./stamp";
import { compileTypeScript } from "./typescript";
import { vendorLlamaCpp } from "./vendor";
import { vendorXGrammar } from "./vendor-xgrammar";

function buildAddon(): void {
  const inputs = [
    "CMakeLists.txt",
    "cmake",
    "native",
    "vendor/llama.cpp/.git/kvchat.stamp",
    "vendor/xgrammar/kvchat.stamp",
  ].map((path) => join(root, path));
  whenChanged(join(root, "build/addon.stamp"), inputs, () => {
    announce("building the addon (minutes the first time)");
    compileAddon(root, join(root, "build"));
  });
}

try {
  requireToolchain({ git: ["git"] });
  vendorLlamaCpp();
  vendorXGrammar();
  buildAddon();
  compileTypeScript();
} catch (error) {
  announce((error as Error).message);
  process.exitCode = 1;
}
