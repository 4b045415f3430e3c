import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { embedMany } from "ai";
import { loadEmbedder } from "kvchat";
import { kvchatEmbedding } from "kvchat/ai-sdk";
import OpenAI from "openai";
import { startOnLoopback } from "../../../test/support/llama-server";
import { words } from "../../../test/support/random";
import { stockTool } from "../../llama-tools";
import { root } from "../../shell";
import { installPeers, type Plan } from "../compare";
import { median, repeated, table, timed, withSpread } from "../statistics";

type Embedding = { embed(texts: string[]): Promise<unknown>; stop(): unknown };

const SHORT = Array.from({ length: 1000 }, (_, index) => words(5 + (index % 16), index));
const LONG = Array.from({ length: 100 }, (_, index) => words(200 + index, index));

async function served(program: string, args: string[]): Promise<Embedding> {
  const { url, child } = await startOnLoopback(program, args);
  const client = new OpenAI({ baseURL: `${url}/v1`, apiKey: "none" });
  return { embed: (input) => client.embeddings.create({ model: "m", input }), stop: () => child.kill("SIGKILL") };
}

/** All contenders load the same GGUF. */
export async function embeddings({ model, threads, runs, only }: Plan): Promise<string> {
  installPeers();
  const llamaServer =
    (...flags: string[]) =>
    () =>
      served(stockTool("llama-server"), ["-m", model, "-t", String(threads), "--embeddings", ...flags]);
  const contenders: Record<string, () => Promise<Embedding>> = {
    async kvchat() {
      const embedder = await loadEmbedder(model, { threads });
      return { embed: (texts) => embedder.embed(texts), stop: () => embedder.dispose() };
    },
    async "kvchat/ai-sdk"() {
      const embedder = await loadEmbedder(model, { threads });
      return {
        embed: (values) => embedMany({ model: kvchatEmbedding(embedder), values }),
        stop: () => embedder.dispose(),
      };
    },
    "kvchat serve": () =>
      served(process.execPath, [
        join(root, "dist/src/cli/main.js"),
        "serve",
        "--embedder",
        model,
        `--threads=${threads}`,
      ]),
    "node-llama-cpp": async () =>
      (await import(pathToFileURL(join(__dirname, "../peers/node-llama-cpp.mjs")).href)).nodeLlamaCppEmbedder(
        model,
        threads,
      ),
    "llama-server": llamaServer(),
    "llama-server -np 16 -kvu": llamaServer("-np", "16", "-kvu"),
  };
  const rows: string[][] = [];
  for (const [name, open] of Object.entries(contenders).filter(([each]) => only.test(each))) {
    const { embed, stop } = await open();
    await embed(SHORT.slice(0, 50));
    const times = (texts: string[]): Promise<number[]> => repeated(runs, () => timed(() => embed(texts)));
    const single = await repeated(runs, async () =>
      median(await repeated(20, (index) => timed(() => embed([SHORT[index]!])))),
    );
    rows.push([name, withSpread(await times(SHORT)), withSpread(await times(LONG)), withSpread(single)]);
    await stop();
  }
  return table([`${runs} runs, ms`, "1,000 texts of 5 to 20 words", "100 of 200 to 300 words", "One short text"], rows);
}
