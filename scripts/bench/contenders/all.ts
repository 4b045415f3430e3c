import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { type Contender, LOOKUP, type Setup, Stopwatch } from "./contender";

const own = (options: object) => async (setup: Setup) => (await import("./kvchat.js")).kvchat(setup, options);
const server = (flags: string[], body?: object) => async (setup: Setup) =>
  (await import("./http.js")).llamaServer(setup, flags, body);
const binding = (options: object) => async (setup: Setup) => {
  const { nodeLlamaCpp } = await import(pathToFileURL(join(__dirname, "../peers/node-llama-cpp.mjs")).href);
  return nodeLlamaCpp(setup, { Stopwatch, LOOKUP }, options);
};

/** Each is imported on demand, so that a trial's process holds only its own. */
export const contenders: Record<string, (setup: Setup) => Promise<Contender>> = {
  kvchat: own({}),
  "kvchat, pauses": own({ pauses: true }),
  "kvchat, no speculation": own({ speculation: false }),
  "kvchat, 135M draft": own({ speculation: { draftModel: "hf:HuggingFaceTB/SmolLM2-135M-Instruct" } }),
  "kvchat, snapshot": own({ snapshots: true }),
  "kvchat, shift": own({ shift: true }),
  "kvchat/ai-sdk": async (setup) => (await import("./adapters.js")).aiSdk(setup),
  "kvchat/langchain": async (setup) => (await import("./adapters.js")).langChain(setup),
  "kvchat serve": async (setup) => (await import("./http.js")).kvchatServe(setup),
  "node-llama-cpp": binding({}),
  "node-llama-cpp, input lookup": binding({ predicts: true }),
  "llama-server": server([]),
  "llama-server -fa off": server(["-fa", "off"]),
  "llama-server --no-repack": server(["--no-repack"]),
  "llama-server -np 1 -fa off --cache-reuse 32": server(["-np", "1", "-fa", "off", "--cache-reuse", "32"]),
  "llama-server --spec-type ngram-simple": server(["--spec-type", "ngram-simple"]),
  "llama-server -fa off --cache-ram 0, slots saved": server(["-fa", "off", "--cache-ram", "0"]),
  "no reuse": server([], { cache_prompt: false }),
};
