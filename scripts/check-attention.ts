// Checks the attention kernel against ggml's reference path. Usage: check:attention [variant…]
import { spawnSync } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { resolveModel } from "../src/models/resolve";
import { REAL_MODEL } from "../test/support/real-model";
import { buildLlamaCpp, stockTool, withKernel } from "./llama-tools";
import { announce, run } from "./shell";
import { vendored } from "./vendor";

interface Variant {
  cmake: string[];
  compiler?: string[];
  emulator?: string[];
  /** Thread counts, and the cases to run at each: a pattern over test-backend-ops' parameters. */
  runs: [threads: number, cases: string][];
}

const TAKEN = "hsk=(64|80|96|112|128|192|256),.*max_bias=0.0.*type_K=(f16|q8_0),type_V=(f16|q8_0)|type_KV=(f16|q8_0)";
/** Those with at most 999 cells or row lists, for slow builds. */
const SMALL =
  "hsk=(64|80|128|256),.*,kv=\\d{1,3},.*max_bias=0.0.*type_K=(f16|q8_0),type_V=(f16|q8_0)|,kv=\\d{1,3},.*type_KV";
const SAMPLE =
  "hsk=(64|80),.*,kv=(113|512),nb=(1|3|32),.*max_bias=0.0.*type_K=(f16|q8_0),type_V=(f16|q8_0)|hs=64,.*type_KV";

const variants: Record<string, Variant> = {
  host: {
    cmake: [],
    runs: [
      [2, TAKEN],
      [1, SMALL],
      [3, SMALL],
      [16, SMALL],
    ],
  },
  avx2: { cmake: ["-DGGML_NATIVE=OFF"], runs: [[2, TAKEN]] },
  asan: { cmake: ["-DLLAMA_SANITIZE_ADDRESS=ON"], compiler: ["c++", "-fsanitize=address"], runs: [[3, SMALL]] },
  neon: {
    cmake: [
      "SYSTEM_NAME=Linux",
      "SYSTEM_PROCESSOR=aarch64",
      "C_COMPILER=aarch64-linux-gnu-gcc",
      "CXX_COMPILER=aarch64-linux-gnu-g++",
    ].map((setting) => `-DCMAKE_${setting}`),
    compiler: ["aarch64-linux-gnu-g++"],
    emulator: ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"],
    runs: [[2, SAMPLE]],
  },
};

function checkOperator(name: string, { cmake, compiler = ["c++"], emulator = [], runs }: Variant): boolean {
  const folder = buildLlamaCpp(vendored, `check-${name}`, ["ggml"], cmake);
  // The test fixes its thread count by the machine's cores.
  const original = readFileSync(join(vendored, "tests/test-backend-ops.cpp"), "utf8");
  const [source, program] = [join(folder, "test-backend-ops.cpp"), join(folder, "test-backend-ops")];
  writeFileSync(source, original.replace("std::max<int>(1, N_THREADS/2)", 'atoi(getenv("THREADS"))'));
  const linking = [`-L${folder}`, `-Wl,-rpath,${folder}`, "-lggml", "-lggml-base", "-lggml-cpu", "-pthread"];
  run(compiler[0]!, [
    ...compiler.slice(1),
    "-std=c++17",
    "-O1",
    `-I${vendored}/ggml/include`,
    source,
    "-o",
    program,
    ...linking,
  ]);
  return runs
    .map(([threads, cases]) => {
      const [command, ...args] = [...emulator, program, "-b", "CPU", "-o", "FLASH_ATTN_EXT.*", "-p", cases];
      const env = { ...process.env, THREADS: String(threads), OMP_WAIT_POLICY: "passive" };
      const { status, stdout, stderr } = spawnSync(command!, args, { env, encoding: "utf8", maxBuffer: 2 ** 28 });
      console.log(`${name}, ${threads} threads: ${/\d+\/\d+ tests passed/.exec(stdout)?.[0] ?? stderr}`);
      for (const line of stdout.split("\n")) if (line.includes("FAIL")) console.log(line);
      return status === 0;
    })
    .every(Boolean);
}

async function checkPerplexity(): Promise<boolean> {
  const model = await resolveModel(REAL_MODEL, { onProgress: () => {} });
  return ["f16", "q8_0"]
    .map((kv) => {
      const args = [
        "-m",
        model,
        "-f",
        join(vendored, "docs/build.md"),
        "-c",
        "2048",
        "--chunks",
        "2",
        "-ub",
        "32",
        "-ctk",
        kv,
        "-ctv",
        kv,
      ];
      const [stock, ours] = [{}, withKernel()].map((env) => {
        const { stdout, stderr } = spawnSync(stockTool("llama-perplexity"), args, {
          env: { ...process.env, ...env },
          encoding: "utf8",
        });
        return Number(/PPL = ([\d.]+)/.exec(stdout + stderr)?.[1]);
      });
      console.log(`perplexity, ${kv} KV: stock ${stock}, kvchat ${ours}`);
      return Math.abs(ours! / stock! - 1) < 0.005;
    })
    .every(Boolean);
}

async function main(names: string[]): Promise<void> {
  for (const name of names.length > 0 ? names : [...Object.keys(variants), "perplexity"]) {
    const passed = name === "perplexity" ? await checkPerplexity() : checkOperator(name, variants[name]!);
    if (!passed) process.exitCode = 1;
    announce(`${name} ${passed ? "passed" : "FAILED"}`);
  }
}

void main(process.argv.slice(2));
