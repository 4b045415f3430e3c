// Makes what the package ships beside its binaries: dist/, and llama.cpp's source, pruned and packed.
import { cpSync, readdirSync } from "node:fs";
import { join } from "node:path";
import { capture, root } from "./shell";
import { compileTypeScript } from "./typescript";
import { vendored, vendorLlamaCpp } from "./vendor";

const BACKENDS = ["cpu", "blas", "cuda", "metal", "vulkan"];
const NEEDED = ["CMakeLists.txt", "LICENSE", "licenses", "cmake", "include", "src", "common", "vendor", "ggml"];

vendorLlamaCpp();
compileTypeScript();

const unused = readdirSync(join(vendored, "ggml/src"), { withFileTypes: true })
  .filter((entry) => entry.isDirectory() && !BACKENDS.includes(entry.name.replace("ggml-", "")))
  .map(({ name }) => `--exclude=llama.cpp/ggml/src/${name}`);
capture(
  "tar",
  ["-czf", "llama.cpp.tgz", ...unused, ...NEEDED.map((path) => `llama.cpp/${path}`)],
  join(root, "vendor"),
);

// The binaries hold this code, so its licences must be readable without unpacking.
const licenses = join(root, "vendor/licenses");
cpSync(join(vendored, "licenses"), licenses, { recursive: true });
for (const path of capture("git", ["ls-files", "LICENSE", "vendor/*LICENSE*"], vendored).split("\n")) {
  cpSync(join(vendored, path), join(licenses, `llama.cpp/${path}`.replaceAll("/", "-")));
}
