import { spawnSync } from "node:child_process";
import { KvchatError } from "../../core/errors";

const installCommands: Partial<Record<NodeJS.Platform, string>> = {
  linux: "sudo apt-get install build-essential cmake git   (Fedora: sudo dnf install gcc-c++ make cmake git)",
  darwin: "xcode-select --install && brew install cmake",
  win32: "winget install Git.Git Kitware.CMake Microsoft.VisualStudio.2022.BuildTools (with the C++ workload)",
};

export function requireToolchain(more: Record<string, string[]> = {}): void {
  const tools: Record<string, string[]> = { CMake: ["cmake"], ...more };
  // On Windows, cmake-js finds Visual Studio itself and reports its absence.
  if (process.platform !== "win32") {
    tools["a C++17 compiler"] = process.env.CXX ? [process.env.CXX] : ["c++", "g++", "clang++"];
    tools["make or Ninja"] = ["make", "ninja"];
  }
  const missing = Object.entries(tools).filter(([, commands]) => !commands.some(isInstalled));
  if (missing.length === 0) return;
  const names = missing.map(([name]) => name).join(", ");
  const command = installCommands[process.platform] ?? "your system's package manager";
  throw new KvchatError("NOT_FOUND", `Building the addon needs ${names}. The basic tools install with:\n  ${command}`);
}

function isInstalled(command: string): boolean {
  return spawnSync(command, ["--version"]).error === undefined;
}
