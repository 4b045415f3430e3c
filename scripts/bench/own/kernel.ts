import { type Format, LAYOUTS } from "../../../test/support/random-blocks";
import { randomModel } from "../../../test/support/random-model";
import { withKernels } from "../../llama-tools";
import type { Plan } from "../compare";
import { type Cell, llamaBench } from "../llama-bench";
import { median, rounded, table } from "../statistics";

const DEPTHS = [0, 512, 2048, 8192];
const BATCHES = [1, 2, 4, 8, 16, 32, 64, 256];
const HEADER = BATCHES.map((batch) => `Batch ${batch}`);

/** For each batch size, llama-bench's tokens a second on our ggml, and the ratio to stock. The two take turns. */
function besideStock(model: string, { threads, runs }: Plan, ours: NodeJS.ProcessEnv, flags: string[]): string[] {
  const args = [...flags, "-n", "8", "-p", BATCHES.slice(1).join(), "-r", "2"];
  const cells: Cell[][] = [[], []];
  for (let run = 0; run < runs; run++) {
    cells[0]!.push(...llamaBench(model, threads, args));
    // As kvchat loads: copied into memory, unless the weights are to stay in the file.
    const loading = flags.includes("--repack") ? [] : ["--load-mode", "none"];
    cells[1]!.push(...llamaBench(model, threads, [...args, ...loading], ours));
  }
  return BATCHES.map((batch) => {
    const [stock, speed] = cells.map((all) =>
      median(all.filter((cell) => cell.batch === batch).flatMap(({ samples }) => samples)),
    );
    return `${rounded(speed!)} (${(speed! / stock!).toFixed(2)}×)`;
  });
}

export async function kernel(plan: Plan): Promise<string> {
  const ours = withKernels();
  const depths = DEPTHS.filter((depth) => plan.only.test(`depth ${depth}`));
  return table(
    ["Depth", ...HEADER],
    depths.map((depth) => [String(depth), ...besideStock(plan.model, plan, ours, ["-d", String(depth)])]),
  );
}

/** Each format in two layers of a 4B model, and in one layer of experts. Both are several times the CPU's caches. */
export async function formats(plan: Plan): Promise<string> {
  const ours = withKernels();
  const attention = { heads: 32, kvHeads: 8, headSize: 128 };
  const dense = { architecture: "qwen3", shape: { ...attention, width: 2560, layers: 2, feedForward: 9728 } } as const;
  const experts = {
    architecture: "qwen3moe",
    shape: { ...attention, width: 2048, layers: 1, feedForward: 768, experts: { count: 64, used: 8 } },
  } as const;
  const kinds = [
    ["dense", dense, []],
    ["experts", experts, []],
    ["mapped", dense, ["--repack", "0"]],
  ] as const;
  const rows: string[][] = [];
  for (const [kind, options, flags] of kinds) {
    for (const quantization of Object.keys(LAYOUTS) as Format[]) {
      const name = `${quantization}, ${kind}`;
      if (!plan.only.test(name)) continue;
      rows.push([name, ...besideStock(await randomModel({ ...options, quantization }), plan, ours, [...flags])]);
    }
  }
  return table(["Weights", ...HEADER], rows);
}
