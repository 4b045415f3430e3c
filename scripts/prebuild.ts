// Builds portable binaries into prebuilds/. Usage: prebuilds -- [--for PLATFORM] [NAME=VALUE…], with settings for CMake.
import { copyFileSync, mkdirSync, readdirSync, readFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { platformName } from "../binding/load";
import { compileAddon } from "../src/llama/build/compile";
import { toolchainFor } from "./cross-compilers";
import { announce, root } from "./shell";
import { readTarget } from "./targets";
import { vendorLlamaCpp } from "./vendor";
import { vendorXGrammar } from "./vendor-xgrammar";

/** That of Ubuntu 22.04 and Debian 12, as docs/install.md promises. */
const NEWEST_VERSIONS = { GLIBC_2: 34, "GLIBCXX_3.4": 30 };

/** These CPU variants are for rare processors, which run the next lower variant about as fast. */
const LEFT_OUT = /ggml-cpu-(cannonlake|cooperlake|piledriver)/;

const { target, args } = readTarget();
const staging = join(root, ".cache/prebuild", target.name);

vendorLlamaCpp();
vendorXGrammar();
compileAddon(root, staging, {
  KVCHAT_PORTABLE: "ON",
  ...(target.name !== platformName() && { CMAKE_TOOLCHAIN_FILE: toolchainFor(target, `${staging}-tools`) }),
  ...Object.fromEntries(args.map((setting) => setting.split(/=(.*)/s))),
});

const [built, out] = [join(staging, "Release"), join(root, target.folder)];
rmSync(out, { recursive: true, force: true });
mkdirSync(out, { recursive: true });
for (const name of readdirSync(built).filter((each) => /\.(node|so|dylib|dll)$/.test(each) && !LEFT_OUT.test(each))) {
  if (target.libc === "glibc") requireOldLibraries(join(built, name));
  // node-gyp-build finds the addon by the tag in its name.
  copyFileSync(join(built, name), join(out, target.libc ? name.replace(/\.node$/, `.${target.libc}.node`) : name));
}
announce(`the binaries are in ${target.folder}`);

function requireOldLibraries(path: string): void {
  const text = readFileSync(path, "latin1");
  for (const [library, newest] of Object.entries(NEWEST_VERSIONS)) {
    const needed = Math.max(
      ...Array.from(text.matchAll(new RegExp(`\0${library}\\.(\\d+)`, "g")), ([, minor]) => Number(minor)),
    );
    if (needed > newest) throw new Error(`${path} needs ${library}.${needed}. Build it on an older system.`);
  }
}
