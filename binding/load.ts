import { existsSync } from "node:fs";
import { dirname, join } from "node:path";
import { KvchatError } from "../src/errors";
import type { Addon } from "./addon";

let loaded: Addon | undefined;

/** Loads the addon on first use, so that importing kvchat costs nothing. */
export function addon(): Addon {
  if (loaded) return loaded;
  const native = open();
  native.initialize(KvchatError);
  // Static destructors run at exit, and must not pull memory from under a decode.
  process.once("exit", () => native.close());
  loaded = native;
  return native;
}

function open(): Addon {
  try {
    return require("node-gyp-build")(packageRoot());
  } catch (cause) {
    const reason = (cause as Error).message.trim();
    throw new KvchatError("ADDON_MISSING", `Cannot load kvchat's addon; run "npm run setup". ${reason}`, { cause });
  }
}

function packageRoot(): string {
  const parent = dirname(__dirname);
  return existsSync(join(parent, "package.json")) ? parent : dirname(parent);
}
