import { execFileSync } from "node:child_process";
import { join } from "node:path";
import { Conversation, loadEngine } from "kvchat";
import { Model } from "kvchat/native";
import { stockTool } from "../../llama-tools";
import type { Plan } from "../compare";
import { Stopwatch } from "../contenders/contender";
import { repeated, table, withSpread } from "../statistics";
import { observeProcess } from "./probes";

function readBandwidth(threads: number): number {
  const probe = ["--import", "tsx", join(__dirname, "read-bandwidth.ts"), String(threads)];
  // It puts glibc's large allocations on huge pages, as the weights are.
  const env = { ...process.env, GLIBC_TUNABLES: "glibc.malloc.hugetlb=1" };
  return Number(execFileSync(process.execPath, probe, { env, encoding: "utf8" }));
}

/** One token a step reads every weight of a dense model, so memory sets its limit. */
export async function bandwidth({ model, threads, runs }: Plan): Promise<string> {
  const { bytes } = (await Model.load(model, { mmap: true })).info;
  const engine = await loadEngine(model, { threads, speculation: false });
  const rows = await repeated(runs, async () => {
    const limit = readBandwidth(threads);
    const watch = new Stopwatch();
    const reply = new Conversation(engine).send("Write a long story.", { maxTokens: 48, temperature: 0 });
    for await (const text of reply) watch.tick(text);
    const reached = (watch.turn((await reply).usage.generatedTokens, 0).tokensPerSecond * bytes) / 1e9;
    return [limit, reached, (100 * reached) / limit];
  });
  await engine.dispose();
  const header = ["Reading memory, GB/s", "Weights read in decoding, GB/s", "Share, %"];
  return table(header, [header.map((_, column) => withSpread(rows.map((row) => row[column]!)))]);
}

/** A whole process that loads the model and generates one token, with the file in the system's cache. */
export async function loading({ model, threads, runs }: Plan): Promise<string> {
  const ours = (mmap: boolean): string[] => [
    process.execPath,
    "-e",
    `const k = require("kvchat"); k.loadEngine(${JSON.stringify(model)}, { threads: ${threads}, contextSize: 256, mmap: ${mmap} })
      .then((engine) => new k.Conversation(engine).send("Hi", { maxTokens: 1 }));`,
  ];
  const commands = Object.entries({
    kvchat: ours(false),
    "kvchat, `mmap: true`": ours(true),
    "llama-bench": [stockTool("llama-bench"), "-m", model, ...`-t ${threads} -p 0 -n 1 -r 1 --no-warmup`.split(" ")],
  });
  const results = await repeated(runs, () =>
    repeated(commands.length, async (index) => {
      const [program, ...args] = commands[index]![1];
      // An untimed run first, so that none is helped or hindered by the memory that another has just freed.
      await observeProcess(program!, args);
      return observeProcess(program!, args);
    }),
  );
  return table(
    [`${runs} runs`, "To the first token and exit, ms", "Peak memory, MB"],
    commands.map(([name], index) => [
      name,
      withSpread(results.map((run) => run[index]!.ms)),
      withSpread(results.map((run) => run[index]!.peakMb)),
    ]),
  );
}
