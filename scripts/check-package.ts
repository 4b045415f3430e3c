// Installs the package as users would, in folders outside the checkout, and chats with each copy (Linux).
// Usage: check:package [step…]. Run "npm run prebuilds" first. KVCHAT_OTHER_NODE names a second Node to try.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { cpSync, mkdirSync, mkdtempSync, readFileSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { type BuildOptions, buildSync } from "esbuild";
import { CHAT, CHAT_MODULE, chatModel } from "./package-checks/chat";
import { announce, capture, packageFile, root, run } from "./shell";

const MAX_INSTALLED_BYTES = 60e6;
const MAX_DEPENDENCIES = 12;
const scratch = mkdtempSync(join(tmpdir(), "kvchat-package-"));
const app = join(scratch, "app");
const CLI = "node_modules/kvchat/dist/src/cli/main.js";

function runIn(cwd: string, [command, ...args]: string[], env: NodeJS.ProcessEnv = {}): string {
  return execFileSync(command!, args, {
    cwd,
    encoding: "utf8",
    stdio: ["ignore", "pipe", "inherit"],
    env: { ...process.env, ...env },
  });
}

function expectChat(cwd: string, command: string[], env: NodeJS.ProcessEnv = {}): void {
  assert.equal(runIn(cwd, command, env), "warm\n");
}

function installInto(folder: string, source: string, flags: string[], env: NodeJS.ProcessEnv = {}): void {
  mkdirSync(folder);
  writeFileSync(join(folder, "package.json"), "{}");
  writeFileSync(join(folder, "chat.mjs"), CHAT_MODULE);
  writeFileSync(join(folder, "chat.cjs"), `const { Conversation, loadEngine } = require("kvchat");\n${CHAT}`);
  runIn(folder, ["npm", "install", source, ...flags], env);
}

/** A PATH with Node, npm and a shell, and no compiler. */
function barePath(): string {
  const folder = mkdtempSync(join(scratch, "bin-"));
  for (const name of ["node", "npm", "sh"]) symlinkSync(capture("which", [name]), join(folder, name));
  return folder;
}

const steps: Record<string, (tarball: string) => void> = {
  tarball(tarball) {
    const withScripts = join(scratch, "with-scripts");
    installInto(withScripts, tarball, [], { PATH: barePath() });
    for (const folder of [app, withScripts])
      for (const file of ["chat.mjs", "chat.cjs"]) expectChat(folder, ["node", file], { PATH: barePath() });
    const logging =
      'require("kvchat").loadEngine(process.env.MODEL, { logger: console.log }).then((engine) => engine.dispose())';
    assert.match(runIn(app, ["node", "-e", logging]), /CPU_KVCHAT model buffer/);
    const bytes = Number.parseInt(capture("du", ["-sB1", join(app, "node_modules")]), 10);
    const { dependencies } = JSON.parse(readFileSync(join(root, "package.json"), "utf8"));
    console.log(`${(bytes / 1e6).toFixed(1)} MB installed; ${Object.keys(dependencies).length} direct dependencies`);
    console.log(runIn(app, ["node", CLI, "doctor"]));
    assert.ok(bytes < MAX_INSTALLED_BYTES && Object.keys(dependencies).length <= MAX_DEPENDENCIES);
  },

  types(tarball) {
    run(process.execPath, [packageFile("publint", "src/cli.js"), "run", tarball, "--strict"]);
    run(process.execPath, [
      packageFile("@arethetypeswrong/cli", "dist/index.js"),
      tarball,
      "--profile",
      "node16",
      "--quiet",
    ]);
  },

  bundle() {
    // A module bundle has no require of its own.
    const banner = {
      js: 'import { createRequire } from "node:module"; const require = createRequire(import.meta.url);',
    };
    const common: BuildOptions = {
      entryPoints: [join(app, "chat.mjs")],
      bundle: true,
      platform: "node",
      logLevel: "error",
    };
    buildSync({ ...common, outfile: join(app, "out/chat.cjs") });
    buildSync({ ...common, outfile: join(app, "out/chat.mjs"), format: "esm", banner });
    for (const file of ["out/chat.cjs", "out/chat.mjs"]) expectChat(app, ["node", file]);

    const [, binary] = /Binary +(.*)/.exec(runIn(app, ["node", CLI, "doctor"]))!;
    const moved = join(scratch, "moved");
    cpSync(dirname(binary!), moved, { recursive: true });
    cpSync(join(app, "out/chat.cjs"), join(moved, "chat.cjs"));
    expectChat(moved, ["node", "chat.cjs"], { KVCHAT_ADDON: binary!.replace(dirname(binary!), moved) });
  },

  machines() {
    const oldCpu = ["qemu-x86_64", "-cpu", "Nehalem", process.execPath];
    assert.match(runIn(app, [...oldCpu, CLI, "doctor"]), /CPU variant +sse42/);
    expectChat(app, [...oldCpu, "chat.cjs"]);
    const asMusl =
      'try { require("kvchat/native").devices(); } catch (error) { console.log(error.code, error.message); }';
    assert.match(runIn(app, ["node", "-e", asMusl], { LIBC: "musl" }), /ADDON_MISSING .*-musl.*kvchat build/);
    if (process.env.KVCHAT_OTHER_NODE) expectChat(app, [process.env.KVCHAT_OTHER_NODE, "chat.mjs"]);
  },

  /** It has no prebuilt binary, so this is also the install step's fallback, from the packed source. */
  git() {
    const folder = join(scratch, "from-git");
    installInto(folder, `git+file://${root}`, [], { KVCHAT_LLAMA_CPP: join(root, "vendor/llama.cpp") });
    assert.match(runIn(folder, ["node", CLI, "doctor"]), /build\/Release/);
    expectChat(folder, ["node", "chat.mjs"]);
  },
};

async function main(names: string[]): Promise<void> {
  process.env.MODEL = await chatModel();
  const tarball = join(
    scratch,
    capture("npm", ["pack", "--silent", "--pack-destination", scratch]).split("\n").at(-1)!,
  );
  installInto(app, tarball, ["--ignore-scripts"]);
  for (const name of names.length > 0 ? names : Object.keys(steps)) {
    steps[name]!(tarball);
    announce(`${name} passed`);
  }
  rmSync(scratch, { recursive: true });
}

void main(process.argv.slice(2));
