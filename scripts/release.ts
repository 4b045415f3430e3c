// Packs the release into release/. All platforms in one package would be too large, so each has its own.
// "platform" and "cuda" pack what "npm run prebuilds" has made; "main" packs the rest, naming the platforms given.
import { execSync } from "node:child_process";
import { cpSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { platformName } from "../binding/load";
import { root } from "./shell";

const [kind, ...platforms] = process.argv.slice(2);
const manifest = JSON.parse(readFileSync(join(root, "package.json"), "utf8"));
const { version, license } = manifest;
const staging = mkdtempSync(join(tmpdir(), "kvchat-release-"));
const stage = (path: string, to: string = path): void =>
  cpSync(join(root, path), join(staging, to), { recursive: true });

function stageBinaries(name: string): object {
  const libc = process.platform === "linux" ? { libc: [platformName().endsWith("musl") ? "musl" : "glibc"] } : {};
  const built = `prebuilds/${process.platform}-${process.arch}`;
  if (kind === "platform") stage(built);
  else
    for (const file of readdirSync(join(root, built))) if (file.includes("ggml-cuda")) stage(`${built}/${file}`, file);
  stage("vendor/licenses", "licenses");
  return {
    name,
    version,
    license,
    description: `Prebuilt binaries for kvchat ${version}`,
    os: [process.platform],
    cpu: [process.arch],
    ...libc,
  };
}

function stageMain(): object {
  for (const path of [...manifest.files, "README.md"]) if (path !== "prebuilds") stage(path);
  const optionalDependencies = Object.fromEntries(platforms.map((platform) => [`kvchat-${platform}`, version]));
  return {
    ...manifest,
    optionalDependencies,
    scripts: { install: manifest.scripts.install },
    devDependencies: undefined,
  };
}

stage("LICENSE");
const staged =
  kind === "main" ? stageMain() : stageBinaries(`kvchat-${kind === "cuda" ? "cuda-" : ""}${platformName()}`);
writeFileSync(join(staging, "package.json"), JSON.stringify(staged, null, 2));
mkdirSync(join(root, "release"), { recursive: true });
execSync(`npm pack --silent "${staging}"`, { cwd: join(root, "release"), stdio: "inherit" });
