// Installs what is in release/ as users would, through a registry on loopback, and chats with a tiny model.
// Usage: check:release [npm|pnpm|yarn|bun|deno…]. It runs on any platform. KVCHAT_EXPECT is a pattern for doctor's output.
import assert from "node:assert/strict";
import { exec, execSync } from "node:child_process";
import { mkdtempSync, readdirSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { promisify } from "node:util";
import { platformName } from "../binding/load";
import { CHAT_MODULE, chatModel } from "./package-checks/chat";
import { serveRegistry } from "./package-checks/registry";
import { announce, root } from "./shell";
import { GPU_PACKAGES } from "./targets";
import { vendorLlamaCpp } from "./vendor";

const CLI = "node_modules/kvchat/dist/src/cli/main.js";

/** Scripts are off, so that a binary that does not load cannot be made up for by compiling one. */
const MANAGERS: Record<string, { add(names: string[]): string; run: string; cli: string }> = {
  npm: { add: (names) => `npm install --ignore-scripts ${names.join(" ")}`, run: "node", cli: "npx kvchat" },
  pnpm: { add: (names) => `pnpm add --ignore-scripts ${names.join(" ")}`, run: "node", cli: "pnpm exec kvchat" },
  yarn: { add: (names) => `yarn add ${names.join(" ")}`, run: "yarn node", cli: "yarn kvchat" },
  bun: { add: (names) => `bun add --ignore-scripts ${names.join(" ")}`, run: "bun", cli: `bun ${CLI}` },
  deno: { add: (names) => `deno add npm:${names.join(" npm:")}`, run: "deno run -A", cli: `deno run -A ${CLI}` },
};

async function main(names: string[]): Promise<void> {
  // The tiny model takes its vocabulary from there.
  vendorLlamaCpp();
  const release = join(root, "release");
  const upstream = execSync("npm config get registry", { encoding: "utf8" }).trim().replace(/\/?$/, "/");
  const { url, server } = await serveRegistry(release, upstream);
  const isHere = (name: string): boolean =>
    name.endsWith(platformName()) && readdirSync(release).some((file) => file.startsWith(`kvchat-${name}-`));
  const packages = ["kvchat", ...GPU_PACKAGES.filter(isHere).map((name) => `kvchat-${name}`)];
  const scratch = mkdtempSync(join(tmpdir(), "kvchat-release-"));
  const env = {
    ...Object.fromEntries(Object.entries(process.env).filter(([name]) => !/^(npm_config_|KVCHAT_ADDON)/i.test(name))),
    MODEL: await chatModel(),
    NPM_CONFIG_REGISTRY: url,
    YARN_NPM_REGISTRY_SERVER: url,
    YARN_UNSAFE_HTTP_WHITELIST: "127.0.0.1",
    YARN_ENABLE_SCRIPTS: "false",
    // A cache would keep an earlier build of the same version.
    XDG_CACHE_HOME: join(scratch, "cache"),
    YARN_GLOBAL_FOLDER: join(scratch, "yarn"),
    BUN_INSTALL_CACHE_DIR: join(scratch, "bun"),
  };
  for (const name of names.length > 0 ? names : ["npm"]) {
    const { add, run, cli } = MANAGERS[name]!;
    const cwd = mkdtempSync(join(scratch, `${name}-app-`));
    const shell = async (command: string): Promise<string> => (await promisify(exec)(command, { cwd, env })).stdout;
    const files = { "package.json": "{}", ".npmrc": `registry=${url}`, "chat.mjs": CHAT_MODULE };
    for (const [file, text] of Object.entries(files)) writeFileSync(join(cwd, file), text);
    await shell(add(packages));
    const report = await shell(`${cli} doctor`);
    console.log(report);
    assert.match(report, new RegExp(process.env.KVCHAT_EXPECT || "Device"));
    assert.equal((await shell(`${run} chat.mjs`)).trim(), "warm");
    announce(`${name} passed`);
  }
  server.close().closeAllConnections();
  rmSync(scratch, { recursive: true });
}

void main(process.argv.slice(2));
