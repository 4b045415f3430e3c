// Runs the native and cache tests on an addon built with a sanitizer (Linux, GCC). Usage: check:sanitize [address|thread]
import { join } from "node:path";
import { compileAddon } from "../src/llama/build/compile";
import { announce, capture, packageFile, root, run } from "./shell";

const RUNTIMES: Record<string, string> = { address: "libasan.so", thread: "libtsan.so" };
const TESTS = [
  "test/llama/context",
  "test/llama/sampler",
  "test/llama/abuse",
  "test/llama/weights",
  "test/grammar/gbnf",
  "test/images/reuse",
  "test/kv/random-walk",
  "test/scheduler/speculation",
];

for (const sanitizer of process.argv.length > 2 ? process.argv.slice(2) : Object.keys(RUNTIMES)) {
  const folder = join(root, ".cache", `sanitize-${sanitizer}`);
  const flags = `-fsanitize=${sanitizer} -O1 -g1`;
  compileAddon(root, folder, {
    CMAKE_C_FLAGS_RELEASE: `${flags} -DNDEBUG`,
    CMAKE_CXX_FLAGS_RELEASE: `${flags} -DNDEBUG`,
  });
  // The sanitizers intercept exceptions, so the C++ library must be there before the addon is.
  const preload = [RUNTIMES[sanitizer]!, "libstdc++.so"].map((name) => capture("c++", [`-print-file-name=${name}`]));
  const vitest = [process.execPath, packageFile("vitest", "vitest.mjs"), "run", "--testTimeout=900000", ...TESTS];
  // ThreadSanitizer needs a fixed address space layout.
  run("setarch", ["-R", "env", `LD_PRELOAD=${preload.join(" ")}`, ...vitest], {
    KVCHAT_ADDON: join(folder, "Release/kvchat.node"),
    KVCHAT_TEST_THREADS: "2",
    ASAN_OPTIONS: "detect_leaks=0:allocator_may_return_null=1",
    TSAN_OPTIONS: "halt_on_error=1:ignore_noninstrumented_modules=1:allocator_may_return_null=1",
  });
  announce(`${sanitizer} sanitizer passed`);
}
