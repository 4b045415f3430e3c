import { withKernels } from "../../llama-tools";
import type { Plan } from "../compare";
import { type Cell, llamaBench } from "../llama-bench";
import { median, rounded, table } from "../statistics";

const DEPTHS = [0, 512, 2048, 8192];
const BATCHES = [1, 2, 4, 8, 16, 32, 64, 128, 512];

/** llama-bench's tokens a second on stock ggml-cpu and on ours, by depth and batch. */
export async function kernel({ model, threads, runs }: Plan): Promise<string> {
  const builds = [{}, withKernels()];
  const cells: Cell[][] = [[], []];
  for (const depth of DEPTHS) {
    // Shallow cells are cheap, and close, so the builds take more turns there.
    for (let round = 0; round < (depth < 2048 ? 2 : 1); round++) {
      const args = [
        "-d",
        String(depth),
        "-n",
        "16",
        "-p",
        BATCHES.slice(1).join(),
        "-r",
        String(depth < 2048 ? Math.ceil(runs / 2) : runs),
      ];
      for (const [index, env] of builds.entries()) cells[index]!.push(...llamaBench(model, threads, args, env));
    }
  }
  const describe = (depth: number, batch: number): string => {
    const [stock, ours] = cells.map((all) =>
      median(all.filter((cell) => cell.depth === depth && cell.batch === batch).flatMap(({ samples }) => samples)),
    );
    return `${rounded(ours!)} (${(ours! / stock!).toFixed(2)}×)`;
  };
  return table(
    ["Batch", ...DEPTHS.map((depth) => `Depth ${depth}`)],
    BATCHES.map((batch) => [String(batch), ...DEPTHS.map((depth) => describe(depth, batch))]),
  );
}
