// Compilers on Linux x64 for the other platforms. They come from conda-forge, so this needs micromamba.
import { existsSync, mkdirSync, rmSync, writeFileSync } from "node:fs";
import { isAbsolute, join } from "node:path";
import { capture, packageFile, root, run } from "./shell";
import type { Target } from "./targets";

const SYSTEMS: Record<string, string> = { linux: "Linux", darwin: "Darwin", win32: "Windows" };
const ZIG_SYSTEMS: Record<string, string> = { linux: "linux-musl", darwin: "macos.13.3", win32: "windows-gnu" };

/** Zig's DLLs export their `atexit`, which then clashes with that of the next. This renames it in the import library. */
const HIDE_ATEXIT =
  'for arg; do case "$arg" in *--out-implib,*) sed -i s/atexit/atexi_/g "$(echo "$arg" | cut -d, -f3)";; esac; done';

type Settings = Record<string, string>;

/** Writes a CMake toolchain file into `folder`, and returns its path. */
export function toolchainFor(target: Target, folder: string): string {
  mkdirSync(folder, { recursive: true });
  const processor = target.cpu === "x64" ? "x86_64" : "aarch64";
  const own = target.libc === "glibc" ? gcc(processor) : zig(target, processor, folder);
  const settings = { CMAKE_SYSTEM_NAME: SYSTEMS[target.os], CMAKE_SYSTEM_PROCESSOR: processor, ...own };
  const path = join(folder, "toolchain.cmake");
  const lines = Object.entries(settings).map(([name, value]) => `set(${name} "${value}" CACHE STRING "" FORCE)\n`);
  writeFileSync(path, lines.join(""));
  return path;
}

function install(name: string, packages: string[]): string {
  const prefix = join(root, ".cache/compilers", name);
  if (!existsSync(prefix)) run("micromamba", ["create", "-y", "-q", "-p", prefix, "-c", "conda-forge", ...packages]);
  return join(prefix, "bin");
}

/** ggml's newest Arm variants need a recent GCC. Its C++ library is linked in, and its C library is an old one. */
function gcc(processor: string): Settings {
  const bin = install(processor, [`gxx_impl_linux-${processor}>=14`, `sysroot_linux-${processor}=2.28`]);
  const tool = (name: string): string => join(bin, `${processor}-conda-linux-gnu-${name}`);
  // conda-forge's specs would have every binary look for libraries in this folder.
  const specs = capture(tool("gcc"), ["-print-file-name=specs"]);
  if (isAbsolute(specs)) rmSync(specs);
  const linking = "-static-libstdc++ -Wl,--exclude-libs,libstdc++.a";
  return {
    CMAKE_C_COMPILER: tool("gcc"),
    CMAKE_CXX_COMPILER: tool("g++"),
    CMAKE_SHARED_LINKER_FLAGS: linking,
    CMAKE_MODULE_LINKER_FLAGS: linking,
  };
}

/** For checks only: Zig has none of Apple's frameworks, and builds for Windows as MinGW does. */
function zig({ os }: Target, processor: string, folder: string): Settings {
  const program = join(install("zig", ["zig=0.15"]), "zig");
  const wrapper = (name: string, flags: string = ""): string => {
    writeFileSync(join(folder, name), `#!/bin/sh -e\n"${program}" ${name} ${flags} "$@"\n${HIDE_ATEXIT}\n`, {
      mode: 0o755,
    });
    return join(folder, name);
  };
  const flags = `-target ${processor}-${ZIG_SYSTEMS[os]} -g0`;
  const tools = {
    CMAKE_C_COMPILER: wrapper("cc", flags),
    CMAKE_CXX_COMPILER: wrapper("c++", flags),
    CMAKE_AR: wrapper("ar"),
    CMAKE_RANLIB: wrapper("ranlib"),
  };
  if (os === "darwin")
    return {
      ...tools,
      GGML_METAL: "OFF",
      GGML_BLAS: "OFF",
      GGML_ACCELERATE: "OFF",
      CMAKE_INSTALL_NAME_TOOL: "true",
      CMAKE_MODULE_LINKER_FLAGS: "-shared",
    };
  if (os !== "win32") return tools;
  const [imports, exports] = [join(folder, "libnode.a"), packageFile("node-api-headers", "def/node_api.def")];
  run(program, ["dlltool", "-m", processor === "x86_64" ? "i386:x86-64" : "arm64", "-d", exports, "-l", imports]);
  return { ...tools, CMAKE_CXX_STANDARD_LIBRARIES: imports };
}
