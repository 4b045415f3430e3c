import { parseArgs } from "node:util";
import { platformName } from "../binding/load";

/** The platforms that have a prebuilt binary. */
export const TARGETS: readonly string[] = [
  "linux-x64",
  "linux-arm64",
  "linux-x64-musl",
  "darwin-arm64",
  "darwin-x64",
  "win32-x64",
  "win32-arm64",
];

/** The GPU back ends that are packages of their own, as they are too large for everyone to get. */
export const GPU_PACKAGES: readonly string[] = ["cuda-linux-x64", "vulkan-linux-x64", "vulkan-win32-x64"];

export type Target = { name: string; os: string; cpu: string; libc: string | undefined; folder: string };

/** A script's arguments, of which `--for NAME` names a platform other than this one. */
export function readTarget(): { target: Target; args: string[] } {
  const { values, positionals } = parseArgs({ options: { for: { type: "string" } }, allowPositionals: true });
  const name = values.for ?? platformName();
  const [os = "", cpu = "", libc = os === "linux" ? "glibc" : undefined] = name.split("-");
  return { target: { name, os, cpu, libc, folder: `prebuilds/${os}-${cpu}` }, args: positionals };
}
