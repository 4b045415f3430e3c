// Packs one package of the release into release/. All platforms in one would be too large, so each has its own.
// Usage: release.ts main | platform | cuda | vulkan [--for PLATFORM]. All but the first pack what "npm run prebuilds" made.
import { execSync } from "node:child_process";
import { cpSync, mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { root } from "./shell";
import { GPU_PACKAGES, readTarget, TARGETS } from "./targets";

const { target, args } = readTarget();
const [kind = "main"] = args;
const manifest = JSON.parse(readFileSync(join(root, "package.json"), "utf8"));
const { version, license } = manifest;
const staging = mkdtempSync(join(tmpdir(), "kvchat-release-"));
const stage = (path: string, to: string = path): void =>
  cpSync(join(root, path), join(staging, to), { recursive: true });

function stageBinaries(): object {
  const isGpu = (file: string): boolean => /ggml-(cuda|vulkan)/.test(file);
  const files = readdirSync(join(root, target.folder));
  const own =
    kind === "platform" ? files.filter((file) => !isGpu(file)) : files.filter((file) => file.includes(`ggml-${kind}`));
  if (own.length === 0) throw new Error(`${target.folder} has no ${kind} binaries`);
  for (const file of own) stage(`${target.folder}/${file}`, kind === "platform" ? undefined : file);
  stage("vendor/licenses", "licenses");
  return {
    name: kind === "platform" ? `kvchat-${target.name}` : `kvchat-${kind}-${target.name}`,
    version,
    license,
    description: `Prebuilt binaries for kvchat ${version}`,
    os: [target.os],
    cpu: [target.cpu],
    libc: target.libc && [target.libc],
    preferUnplugged: true,
  };
}

function stageMain(): object {
  for (const path of [...manifest.files, "README.md"]) if (path !== "prebuilds") stage(path);
  const byPackage = (names: readonly string[], value: unknown): object =>
    Object.fromEntries(names.map((name) => [`kvchat-${name}`, value]));
  return {
    ...manifest,
    optionalDependencies: byPackage(TARGETS, version),
    // Strict package managers let a package find only what it declares.
    peerDependencies: { ...manifest.peerDependencies, ...byPackage(GPU_PACKAGES, version) },
    peerDependenciesMeta: { ...manifest.peerDependenciesMeta, ...byPackage(GPU_PACKAGES, { optional: true }) },
    scripts: { install: manifest.scripts.install },
    devDependencies: undefined,
  };
}

/** Provenance needs a package to name the repository that built it. */
function origin(): object {
  const { GITHUB_SERVER_URL: server, GITHUB_REPOSITORY: name } = process.env;
  return server && name ? { repository: { type: "git", url: `git+${server}/${name}.git` } } : {};
}

stage("LICENSE");
const staged = { ...(kind === "main" ? stageMain() : stageBinaries()), ...origin() };
writeFileSync(join(staging, "package.json"), JSON.stringify(staged, null, 2));
mkdirSync(join(root, "release"), { recursive: true });
execSync(`npm pack --silent "${staging}"`, { cwd: join(root, "release"), stdio: "inherit" });
rmSync(staging, { recursive: true });
