import { parseArgs } from "node:util";
import { defaultThreads } from "kvchat/native";
import { compare, type Plan } from "./compare";
import { models } from "./models";
import { embeddings } from "./own/embeddings";
import { abort, footprint, idle, parsing, snapshot } from "./own/engine";
import { erasing } from "./own/erasing";
import { images } from "./own/images";
import { inputs } from "./own/inputs";
import { formats, kernel } from "./own/kernel";
import { longHistory } from "./own/long-history";
import { plateau, resuming } from "./own/memory";
import { load, soak } from "./own/soak";
import { stores } from "./own/stores";
import { toolUse } from "./own/tool-use";
import { bandwidth, loading } from "./own/weights";
import { facts, growth, shift } from "./own/windows";
import { publish, record } from "./publish";
import { scenarios } from "./scenarios";

/** Measurements of kvchat alone. */
const own: Record<string, (plan: Plan) => Promise<string>> = {
  kernel,
  formats,
  bandwidth,
  loading,
  footprint,
  abort,
  idle,
  growth,
  history: longHistory,
  erasing,
  embeddings,
  images,
  "tool-use": toolUse,
  facts,
  shift,
  stores,
  snapshot,
  resuming,
  plateau,
  parsing,
  inputs,
  soak,
  load,
};

const usage = `Usage: npm run bench -- [NAME…] [--model NAME] [--runs 5] [--threads N] [--only PATTERN] [--label TEXT]

Beside the peers: ${Object.keys(scenarios).join(", ")} (default: warm, decode, footprint)
kvchat alone: ${Object.keys(own).join(", ")}
publish: writes the latest results into docs/benchmarks.md; --label keeps apart those of another build
Models: ${Object.keys(models).join(", ")}, or a GGUF's path`;

async function main(): Promise<void> {
  const text = { type: "string" } as const;
  const { values, positionals } = parseArgs({
    options: { model: text, runs: text, threads: text, only: text, label: text },
    allowPositionals: true,
  });
  const names = positionals.length > 0 ? positionals : ["warm", "decode", "footprint"];
  const { model: modelName = "smollm2-135m", runs = 5, threads = defaultThreads(), only = "" } = values;
  if (!names.every((name) => name === "publish" || name in scenarios || name in own)) return console.log(usage);
  const plan = {
    model: (await models[modelName]?.()) ?? modelName,
    runs: Number(runs),
    threads: Number(threads),
    only: new RegExp(only),
  };
  for (const name of names.filter((each) => each !== "publish")) {
    const result = name in own ? { text: await own[name]!(plan) } : compare(name, plan);
    if (modelName in models) record([name, modelName, ...(values.label ? [values.label] : [])].join(" "), result);
    console.log(`\n${name}, ${modelName}, ${plan.threads} threads\n\n${result.text}`);
  }
  if (names.includes("publish")) publish();
}

void main();
