import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { generateText } from "ai";
import { Conversation, type LocalEngine, loadEngine, memoryStore } from "kvchat";
import { kvchat } from "kvchat/ai-sdk";
import { Context } from "kvchat/native";
import { startServer } from "../../../dist/src/server/server";
import { vendored } from "../../vendor";
import type { Plan } from "../compare";
import { median, repeated, rounded, table, withSpread } from "../statistics";

type Plain = { role: "user" | "assistant"; content: string };

const TOKENS = 32_000;
const WORDS = { user: 12, assistant: 30 };

/** The next words of llama.cpp's manual: prose, lists and code. */
function manualReader(): (count: number) => string {
  const folder = join(vendored, "docs");
  const pages = readdirSync(folder).filter((name) => name.endsWith(".md"));
  const words = pages.sort().flatMap((name) => readFileSync(join(folder, name), "utf8").split(/\s+/));
  return (count) => words.splice(0, count).join(" ");
}

async function historyOf(engine: LocalEngine, read: (count: number) => string): Promise<Plain[]> {
  const messages: Plain[] = [];
  while (
    messages.length === 0 ||
    (await engine.measure({ system: undefined, owner: undefined, time: 0, messages })) < TOKENS
  )
    for (const role of ["user", "assistant"] as const) messages.push({ role, content: read(WORDS[role]) });
  return messages;
}

/** What a warm turn spends before the model starts, in a history of many short turns under Qwen3's template. */
export async function longHistory({ model, threads, runs }: Plan): Promise<string> {
  const chatTemplate = readFileSync(join(vendored, "models/templates/Qwen-Qwen3-0.6B.jinja"), "utf8");
  const engine = await loadEngine(model, { threads, chatTemplate, contextSize: 32_768 });
  const server = await startServer(engine, {
    host: "127.0.0.1",
    port: 0,
    apiKeys: [],
    modelName: "m",
    store: memoryStore(),
  });
  const read = manualReader();
  const history = await historyOf(engine, read);
  const chat = new Conversation(engine);
  await chat.append(history);
  const post = async (messages: Plain[]): Promise<string> => {
    const body = JSON.stringify({ messages, max_tokens: 1 });
    const answer = await (await fetch(`${server.url}/v1/chat/completions`, { method: "POST", body })).json();
    return (answer as { choices: [{ message: Plain }] }).choices[0].message.content;
  };
  const callers: Record<string, (messages: Plain[]) => Promise<string>> = {
    "`Conversation`": async (messages) => (await chat.send(messages.at(-1)!.content, { maxTokens: 1 })).text,
    "`/v1/chat/completions`": post,
    "AI SDK": async (messages) => (await generateText({ model: kvchat(engine), messages, maxOutputTokens: 1 })).text,
  };

  // Choosing the window and building the prompt both happen in `measure`.
  const clock = { promptMs: 0, modelStartedAt: 0, busyAtModel: 0 };
  const busy = (): number => performance.eventLoopUtilization().active;
  const [{ measure }, { decode }] = [engine, Context.prototype];
  engine.measure = (request) => {
    const startedAt = performance.now();
    return measure.call(engine, request).finally(() => (clock.promptMs += performance.now() - startedAt));
  };
  Context.prototype.decode = function (this: Context, batch) {
    if (clock.modelStartedAt === 0) Object.assign(clock, { modelStartedAt: performance.now(), busyAtModel: busy() });
    return decode.call(this, batch);
  };
  const rows: string[][] = [];
  for (const [name, ask] of Object.entries(callers)) {
    const messages = [...history];
    const turns = await repeated(runs + 1, async () => {
      messages.push({ role: "user", content: read(WORDS.user) });
      Object.assign(clock, { promptMs: 0, modelStartedAt: 0 });
      const [startedAt, busyAtStart] = [performance.now(), busy()];
      messages.push({ role: "assistant", content: await ask([...messages]) });
      const { promptMs, modelStartedAt, busyAtModel } = clock;
      const ms = performance.now() - startedAt;
      await engine.idle();
      return { ms, promptMs, beforeMs: modelStartedAt - startedAt, loopMs: busyAtModel - busyAtStart };
    });
    const of = (figure: keyof (typeof turns)[0]): number[] => turns.slice(1).map((turn) => turn[figure]);
    const share = (figure: "promptMs" | "beforeMs"): string =>
      `${rounded(median(of(figure)))} (${((100 * median(of(figure))) / median(of("ms"))).toFixed(1)}%)`;
    rows.push([name, withSpread(of("ms")), share("promptMs"), share("beforeMs"), rounded(median(of("loopMs")))]);
  }
  Context.prototype.decode = decode;
  await server.drain();
  await engine.dispose();
  const heading = `${history.length} messages`;
  return table(
    [heading, "TTFT, ms", "Building the prompt, ms", "All before the model, ms", "Of that, on the event loop"],
    rows,
  );
}
