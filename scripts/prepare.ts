// Makes what the package ships beside its binaries: dist/, and the source of llama.cpp and XGrammar, pruned and packed.
import { cpSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { capture, packageFile, root } from "./shell";
import { compileTypeScript } from "./typescript";
import { vendored, vendorLlamaCpp } from "./vendor";
import { vendorXGrammar, xgrammar } from "./vendor-xgrammar";

const BACKENDS = ["cpu", "blas", "cuda", "metal", "vulkan"];
const NEEDED = [
  "CMakeLists.txt",
  "LICENSE",
  "licenses",
  "cmake",
  "include",
  "src",
  "common",
  "vendor",
  "ggml",
  "tools/mtmd",
];

vendorLlamaCpp();
vendorXGrammar();
compileTypeScript();

const unused = readdirSync(join(vendored, "ggml/src"), { withFileTypes: true })
  .filter((entry) => entry.isDirectory() && !BACKENDS.includes(entry.name.replace("ggml-", "")))
  .map(({ name }) => `--exclude=llama.cpp/ggml/src/${name}`);
capture(
  "tar",
  ["-czf", "sources.tgz", ...unused, "xgrammar", ...NEEDED.map((path) => `llama.cpp/${path}`)],
  join(root, "vendor"),
);

// The binaries hold this code, so its licences must be readable without unpacking.
const licenses = join(root, "vendor/licenses");
cpSync(join(vendored, "licenses"), licenses, { recursive: true });
for (const path of capture("git", ["ls-files", "LICENSE", "vendor/*LICENSE*"], vendored).split("\n")) {
  cpSync(join(vendored, path), join(licenses, `llama.cpp/${path}`.replaceAll("/", "-")));
}
for (const path of ["LICENSE", "NOTICE", "3rdparty/dlpack/LICENSE"]) {
  cpSync(join(xgrammar, path), join(licenses, `xgrammar/${path}`.replaceAll("/", "-")));
}
const [picojsonLicense = ""] = readFileSync(join(xgrammar, "3rdparty/picojson/picojson.h"), "utf8").split("#pragma");
writeFileSync(join(licenses, "xgrammar-3rdparty-picojson-LICENSE"), picojsonLicense);
cpSync(packageFile("@huggingface/gguf", "LICENSE"), join(licenses, "huggingface-gguf-LICENSE"));
