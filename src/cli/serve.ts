import { basename } from "node:path";
import { parseArgs } from "node:util";
import { expectInteger } from "../core/checks";
import { defer } from "../core/lifetime";
import { requireSafeAddress, startServer } from "../server/server";
import { fileStore } from "../stores/file";
import { memoryStore } from "../stores/memory";
import { engineFlags, loadEngineFromFlags } from "./engine-flags";
import { describeFlags, numberFlag, POLICY_NAMES, text, windowFlag } from "./flags";

const HOUR_MS = 3_600_000;

const flags = {
  ...engineFlags,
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
    modelName: basename(values.model ?? "", ".gguf"),
    window: values.window === undefined ? undefined : windowFlag(values.window),
    store: values.store
      ? fileStore(values.store, { ttlMs: 30 * 24 * HOUR_MS })
      : memoryStore({ ttlMs: HOUR_MS, maxBytes: 2 ** 28 }),
  };
  requireSafeAddress(options);
  const engine = await loadEngineFromFlags(values, { maxQueue: numberFlag(values, "max-queue") });
  try {
    const server = await startServer(engine, options);
    const stopping = defer();
    for (const signal of ["SIGTERM", "SIGINT"]) process.once(signal, stopping.resolve);
    console.log(`Listening on ${server.url}/v1`);
    await stopping.promise;
    await server.drain();
  } finally {
    await engine.dispose();
  }
}
