// llama.cpp's test-backend-ops, with our cases added, compares each kernel with ggml's reference path.
import { spawnSync } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { buildLlamaCpp } from "../llama-tools";
import { root, run } from "../shell";
import { whenChanged } from "../stamp";
import { vendored } from "../vendor";

export interface Variant {
  cmake: string[];
  /** The flag of /proc/cpuinfo without which it cannot run. */
  needs?: string;
  compiler?: string[];
  emulator?: string[];
  /** Thread counts, and the cases to run at each: a pattern over test-backend-ops' parameters. */
  runs: [threads: number, cases: string][];
}

const PRODUCTS = "MUL_MAT,MUL_MAT_ID,GET_ROWS";
const OPERATORS = `${PRODUCTS},FLASH_ATTN_EXT.*,GATED_DELTA_NET,SSM_CONV,MUL,GEGLU`;
const OUR_CASES = join(root, "test/kernels/cases.h");

const OURS = "^kvchat";
const QUANTIZED = "type_a=(q[458]_0|q[3-6]_K|iq4_xs|iq4_nl|mxfp4),type_b=f32";
const ATTENTION = "max_bias=0.0.*type_K=(f16|q8_0),type_V=(f16|q8_0)";
const RECURRENT = "head_count=|ne_b=";
/** Ours, and every case of llama.cpp's that a kernel takes. */
const ALL = `${OURS}|${QUANTIZED}|hsk=(64|80|96|112|128|192|256),.*${ATTENTION}|type_KV=(f16|q8_0)|${RECURRENT}`;
/** Ours, and a sample of llama.cpp's small ones. */
const SMALL = `${OURS}|${QUANTIZED}.*m=\\d\\d,n=\\d,k=256|hsk=(64|80),.*,kv=113,.*${ATTENTION}|hs=64,.*type_KV`;

const x86 = (...extensions: string[]): string[] => [
  "-DGGML_NATIVE=OFF",
  ...extensions.map((extension) => `-DGGML_${extension}=ON`),
];

export const variants: Record<string, Variant> = {
  host: {
    cmake: [],
    runs: [
      [2, ALL],
      [1, SMALL],
      [3, SMALL],
      [16, SMALL],
    ],
  },
  avx2: { cmake: x86(), needs: "avx2", runs: [[3, SMALL]] },
  "avx-vnni": { cmake: x86("AVX_VNNI"), needs: "avx_vnni", runs: [[3, SMALL]] },
  avx512: { cmake: x86("AVX512"), needs: "avx512bw", runs: [[3, SMALL]] },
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
    runs: [[2, `${OURS},(hs=(64|80)|type=f32)|hsk=64,.*,kv=113,nb=(1|32),.*${ATTENTION}`]],
  },
};

/** Each edit goes where its text first occurs. */
const EDITS: [string, string][] = [
  ["static bool test_backend(", `#include "${OUR_CASES}"\n$&`],
  ["test_cases = make_test_cases_eval();", "$& add_our_cases(test_cases);"],
  ["struct test_case {", "static ggml_backend_buffer_ptr pack_weights(ggml_context *, ggml_backend_t);\n$&"],
  ["ggml_backend_buffer_ptr buf_weights(nullptr);", "$& const auto packed = pack_weights(ctx.get(), backend1);"],
  ["std::max<int>(1, N_THREADS/2)", 'atoi(getenv("THREADS"))'],
];

/** One program serves all the variants of a compiler, since it finds ggml through LD_LIBRARY_PATH. */
function buildProgram(libraries: string, [compiler, ...flags]: string[]): string {
  const original = join(vendored, "tests/test-backend-ops.cpp");
  const program = join(libraries, "../..", `test-backend-ops-${compiler}${flags.join("")}`);
  whenChanged(`${program}.stamp`, [original, OUR_CASES, __filename], () => {
    const source = EDITS.reduce(
      (text, [from, to]) => {
        if (!text.includes(from)) throw new Error(`test-backend-ops.cpp no longer has "${from}"`);
        return text.replace(from, to);
      },
      readFileSync(original, "utf8"),
    );
    writeFileSync(`${program}.cpp`, source);
    const linking = [`-L${libraries}`, "-lggml", "-lggml-base", "-lggml-cpu", "-pthread"];
    const options = [...flags, "-std=c++17", "-O1", `-I${vendored}/ggml/include`];
    run(compiler!, [...options, `${program}.cpp`, "-o", program, ...linking]);
  });
  return program;
}

export function checkOperators(name: string, { cmake, compiler = ["c++"], emulator = [], runs }: Variant): boolean {
  const libraries = buildLlamaCpp(vendored, `kernels-${name}`, ["ggml"], cmake);
  const [command, ...args] = [...emulator, buildProgram(libraries, compiler), "-b", "CPU"];
  const passes = (threads: number, cases: string, packed: boolean): boolean => {
    const settings = { THREADS: String(threads), OMP_WAIT_POLICY: "passive", LD_LIBRARY_PATH: libraries };
    const { status, stdout, stderr } = spawnSync(
      command!,
      [...args, "-o", packed ? PRODUCTS : OPERATORS, "-p", cases],
      {
        env: { ...process.env, ...settings, ...(packed && { PACKED: "1" }) },
        encoding: "utf8",
        maxBuffer: 2 ** 28,
      },
    );
    const summary = /\d+\/\d+ tests passed/.exec(stdout)?.[0] ?? stderr;
    console.log(`${name}, ${threads} threads, ${packed ? "packed" : "plain"} weights: ${summary}`);
    for (const line of stdout.split("\n")) if (line.includes("FAIL")) console.log(line);
    return status === 0;
  };
  // Only x86 packs weights.
  const layouts = emulator.length > 0 ? [false] : [false, true];
  return runs.flatMap(([threads, cases]) => layouts.map((packed) => passes(threads, cases, packed))).every(Boolean);
}
