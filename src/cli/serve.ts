import { basename } from "node:path";
import { parseArgs } from "node:util";
import { expectInteger } from "../core/checks";
import { defer } from "../core/lifetime";
import { loadEmbedder } from "../encoders/embedder";
import { loadReranker } from "../encoders/reranker";
import { checkServerOptions, startServer } from "../server/server";
import { fileStore } from "../stores/file";
import { engineFlags, loadEngineFromFlags } from "./engine-flags";
import { describeFlags, numberFlag, POLICY_NAMES, text, windowFlag } from "./flags";
import { note, progressPrinter } from "./terminal";

const DAY_MS = 86_400_000;

const flags = {
  ...engineFlags,
  embedder: text("SOURCE", "A model for /v1/embeddings"),
  reranker: text("SOURCE", "A model for /v1/rerank"),
  cors: {
    ...text("ORIGIN", "Lets its pages call the server, as local ones can; may be repeated"),
    multiple: true as const,
  },
  host: text("ADDRESS", "Any but loopback needs API keys (127.0.0.1)"),
  port: text("N", "(8080)"),
  window: text("POLICY", `When a history is too long: ${POLICY_NAMES.join(", ")} (it is refused)`),
  "max-queue": text("N", "Requests that may wait before the answer is 429 (1024)"),
  store: text("DIR", "Keeps responses there for 30 days, instead of the last hour's 256 MiB in memory"),
};

export const usage = `Usage: kvchat serve --model SOURCE [options]

${describeFlags(flags)}

KVCHAT_API_KEYS is a comma-separated list of keys; each is an owner.`;

export async function run(args: string[]): Promise<void> {
  const { values } = parseArgs({ args, options: flags });
  const options = {
    host: values.host ?? "127.0.0.1",
    port: expectInteger(numberFlag(values, "port") ?? 8080, "--port", 0, 65_535),
    apiKeys: process.env.KVCHAT_API_KEYS?.match(/[^\s,]+/g) ?? [],
    cors: values.cors,
    modelName: basename(values.model ?? "", ".gguf"),
    window: values.window === undefined ? undefined : windowFlag(values.window),
    store: values.store ? fileStore(values.store, { ttlMs: 30 * DAY_MS }) : undefined,
    log: note,
  };
  checkServerOptions(options);
  const loaded: { dispose(): Promise<void> }[] = [];
  const keep = <Part extends (typeof loaded)[number]>(part: Part): Part => {
    loaded.push(part);
    return part;
  };
  try {
    const maxQueue = numberFlag(values, "max-queue");
    const shared = { maxQueue, threads: numberFlag(values, "threads"), onProgress: progressPrinter() };
    const needsEngine = values.model !== undefined || !(values.embedder || values.reranker);
    const engine = needsEngine ? keep(await loadEngineFromFlags(values, { maxQueue })) : undefined;
    const embedder = values.embedder ? keep(await loadEmbedder(values.embedder, shared)) : undefined;
    const reranker = values.reranker ? keep(await loadReranker(values.reranker, shared)) : undefined;
    const server = await startServer(engine, { ...options, embedder, reranker });
    const stopping = defer();
    for (const signal of ["SIGTERM", "SIGINT"]) process.once(signal, stopping.resolve);
    if (engine) note(`A window of ${engine.contextSize} tokens, in a pool of ${engine.poolSize}`);
    console.log(`Listening on ${server.url}/v1`);
    await stopping.promise;
    await server.drain();
  } finally {
    await Promise.all(loaded.map((part) => part.dispose()));
  }
}
