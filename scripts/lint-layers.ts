// Fails if a file of src/ imports from a folder that is listed after its own. Type imports count too.
import { readdirSync, readFileSync } from "node:fs";
import { join, posix } from "node:path";
import { root } from "./shell";

/** Every folder has a place of its own, so no two can import each other. The entry points in `src` come last. */
const LAYERS = [
  ["core"],
  ["grammar"],
  ["llama", "llama/build"],
  ["models/convert", "models/hub", "models"],
  ["prompt", "output"],
  ["kv", "kv/blobs"],
  ["scheduler"],
  ["engines", "engines/local", "encoders"],
  ["turn/tools", "turn/window", "turn", "turn/whole-history"],
  ["stores", "conversation"],
  ["protocols"],
  ["adapters", "server", "cli", "testing", "."],
].flat();

const RELATIVE_IMPORT = /(?:from|import|require)\s*\(?"(\.[^"]*)"/g;

function faultsOf(file: string, source: string): string[] {
  const folder = posix.dirname(file);
  if (!LAYERS.includes(folder)) return [`src/${folder} has no place in LAYERS`];
  const allowed = [...LAYERS.slice(0, LAYERS.indexOf(folder) + 1), ...(folder === "llama" ? ["../binding"] : [])];
  return Array.from(source.matchAll(RELATIVE_IMPORT), ([, path = ""]) => posix.join(folder, path))
    .filter((target) => !allowed.includes(LAYERS.includes(target) ? target : posix.dirname(target)))
    .map((target) => `src/${file} must not import ${posix.join("src", target)}`);
}

const sources = process.argv[2] ?? join(root, "src");
const faults = readdirSync(sources, { recursive: true, encoding: "utf8" })
  .filter((file) => file.endsWith(".ts"))
  .flatMap((file) => faultsOf(file.replaceAll("\\", "/"), readFileSync(join(sources, file), "utf8")));
for (const fault of faults) console.error(fault);
process.exitCode = faults.length > 0 ? 1 : 0;
