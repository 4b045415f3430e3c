import { createHash } from "node:crypto";
import { mkdirSync, readdirSync, readFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import pin from "../vendor/xgrammar.json";
import { announce, capture, root } from "./shell";
import { whenChanged } from "./stamp";

export const xgrammar: string = join(root, "vendor/xgrammar");
const patchFolder = join(root, "vendor/xgrammar-patches");
const NEEDED = [
  "LICENSE",
  "NOTICE",
  "cpp",
  "include",
  "3rdparty/picojson",
  "3rdparty/dlpack/LICENSE",
  "3rdparty/dlpack/include",
];

/** Puts the C++ part of the pinned XGrammar release, with our patches, in vendor/xgrammar. */
export function vendorXGrammar(): void {
  const patches = readdirSync(patchFolder).map((name) => join(patchFolder, name));
  whenChanged(join(xgrammar, "kvchat.stamp"), [join(root, "vendor/xgrammar.json"), ...patches], () => {
    announce(`fetching XGrammar ${pin.version}`);
    rmSync(xgrammar, { recursive: true, force: true });
    mkdirSync(xgrammar);
    const archive = join(xgrammar, "source.tgz");
    capture("curl", ["--fail", "--silent", "--show-error", "--location", "--retry", "3", "--output", archive, pin.url]);
    const hash = createHash("sha256").update(readFileSync(archive)).digest("hex");
    if (hash !== pin.sha256) throw new Error(`${pin.url} has the SHA-256 ${hash}, not ${pin.sha256}`);
    const members = NEEDED.map((path) => `xgrammar-${pin.version}/${path}`);
    capture("tar", ["-xzf", "source.tgz", "--strip-components=1", ...members], xgrammar);
    rmSync(archive);
    for (const patch of patches) capture("git", ["apply", "--directory=vendor/xgrammar", patch]);
  });
}
