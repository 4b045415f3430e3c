// Builds this platform's portable binaries into prebuilds/. Arguments are CMake settings, NAME=VALUE.
import { mkdirSync, rmSync, writeFileSync } from "node:fs";
import { delimiter, join } from "node:path";
import { packageFile, root, run } from "./shell";
import { vendorLlamaCpp } from "./vendor";
import { vendorXGrammar } from "./vendor-xgrammar";

const staging = join(root, ".cache/prebuild");
const settings = {
  KVCHAT_PORTABLE: "ON",
  ...Object.fromEntries(process.argv.slice(2).map((setting) => setting.split(/=(.*)/s))),
};
const shim = join(__dirname, `cmake-as-node-gyp.${process.platform === "win32" ? "cmd" : "ts"}`);

vendorLlamaCpp();
vendorXGrammar();
mkdirSync(staging, { recursive: true });
writeFileSync(join(staging, "package.json"), '{ "name": "kvchat" }');
rmSync(join(root, "prebuilds"), { recursive: true, force: true });
const args = [
  "--napi",
  "--strip",
  "--cwd",
  staging,
  "--out",
  root,
  "--node-gyp",
  shim,
  ...(process.platform === "linux" ? ["--tag-libc"] : []),
];
run(process.execPath, [packageFile("prebuildify", "bin.js"), ...args], {
  KVCHAT_CMAKE_SETTINGS: JSON.stringify(settings),
  PATH: `${join(root, "node_modules/.bin")}${delimiter}${process.env.PATH}`,
});
