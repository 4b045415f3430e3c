import { existsSync, readdirSync, readFileSync } from "node:fs";
import { dirname, join, resolve } from "node:path";
import { KvchatError } from "../src/core/errors";
import type { Addon } from "./addon";

let loaded: Addon | undefined;

/** Loads the addon on first use, so that importing kvchat costs nothing. */
export function addon(): Addon {
  if (loaded) return loaded;
  const native = { exports: {} as Addon };
  const path = addonPath();
  try {
    process.dlopen(native, path);
  } catch (cause) {
    throw missingAddon(`${path} does not load here (${(cause as Error).message})`, cause);
  }
  native.exports.initialize(KvchatError, backendFolders(dirname(path)));
  // Static destructors run at exit, and must not pull memory from under a decode.
  process.once("exit", () => native.exports.close());
  loaded = native.exports;
  return loaded;
}

/** KVCHAT_ADDON, a source build, or the prebuilt binary for this platform, in that order. */
export function addonPath(): string {
  if (process.env.KVCHAT_ADDON) return resolve(process.env.KVCHAT_ADDON);
  const { path: find } = require("node-gyp-build/node-gyp-build.js");
  for (const folder of [packageRoot(), installedFolder(`kvchat-${platformName()}`)]) {
    try {
      if (folder) return find(folder);
    } catch {
      // It throws when the folder has no binary for this platform.
    }
  }
  throw missingAddon(`there is no binary for ${platformName()}`);
}

export function platformName(): string {
  const isMusl = existsSync("/etc/alpine-release") || process.env.LIBC === "musl";
  return `${process.platform}-${process.arch}${isMusl ? "-musl" : ""}`;
}

/** The folder of kvchat's package.json; from within a bundle, that of the installed package. */
export function packageRoot(): string | undefined {
  const own = typeof __dirname === "string" ? [join(__dirname, ".."), join(__dirname, "../..")] : [];
  return own.find((folder) => existsSync(join(folder, "native/addon.cpp"))) ?? installedFolder("kvchat");
}

/** The packages with a GPU back end that are installed. One of another version would not match the addon's ggml. */
export function gpuPackages(): { name: string; folder: string; isUsable: boolean }[] {
  const versionOf = (folder: string | undefined): string | undefined =>
    folder && JSON.parse(readFileSync(join(folder, "package.json"), "utf8")).version;
  return ["cuda", "vulkan"].flatMap((gpu) => {
    const name = `kvchat-${gpu}-${platformName()}`;
    const folder = installedFolder(name);
    return folder ? { name, folder, isUsable: versionOf(folder) === versionOf(packageRoot()) } : [];
  });
}

/** A back end that was built beside the addon takes the place of its package. */
function backendFolders(own: string): string[] {
  const isBuilt = (folder: string): boolean =>
    readdirSync(folder).some((name) => name.includes("ggml-") && existsSync(join(own, name)));
  return [own, ...gpuPackages().flatMap(({ folder, isUsable }) => (isUsable && !isBuilt(folder) ? folder : []))];
}

function installedFolder(name: string): string | undefined {
  try {
    return dirname(require.resolve(`${name}/package.json`));
  } catch {
    return undefined;
  }
}

function missingAddon(reason: string, cause?: unknown): KvchatError {
  const advice = 'Run "npx kvchat build" to compile it, or set KVCHAT_ADDON to the path of its .node file.';
  return new KvchatError("ADDON_MISSING", `Cannot load kvchat's addon: ${reason}. ${advice}`, { cause });
}
