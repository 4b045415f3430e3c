import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { words } from "../../test/support/random";
import { llamaCppModels } from "../../test/support/vocabularies";
import { agent } from "./agent";
import { type BenchTool, type Chat, type Contender, LOOKUP, type Setup, type Turn } from "./contenders/contender";
import { mean, median, repeated, timed } from "./statistics";
import { FIFTY_TOOLS, FORMS } from "./structured";

export type Figures = Record<string, number>;

export interface Scenario {
  contenders: string[];
  setup?: Partial<Setup>;
  /** Each phase runs in a new process. */
  phases: ((contender: Contender, name: string) => Promise<Figures>)[];
}

const PEERS = ["node-llama-cpp", "llama-server"];
const TUNED = ["llama-server -fa off", "llama-server --no-repack"];
const INTERFACES = ["kvchat/ai-sdk", "kvchat/langchain", "kvchat serve"];
const SHORT = { maxTokens: 32, temperature: 0 };
const LONG_SYSTEM = words(1980, 0);
const QUESTIONS = [
  "Explain in detail how a bicycle works, from the pedals to the brakes.",
  "Write a long story about a lighthouse keeper who finds a map.",
  "Describe at length how bread is made, and why each step matters.",
  "Give a full account of what happens to water over a year in the mountains.",
];
const PASSAGE =
  `The harbour at Marlow opens at six, when the first ferry comes in from the islands. The crew unload milk, post and
crates of fish, and the market on the quay is busy by seven. In winter the storms often close the route for days, so every
household in Marlow keeps a store of flour, oil and candles. The school has forty pupils and two teachers, and the doctor
visits on Tuesdays. Most visitors come in July for the boat races, which end with a dance in the old net loft. The council
of Marlow has voted to repair the sea wall next spring, although nobody yet knows who will pay for it.`.replaceAll(
    "\n",
    " ",
  );

/** Asks for a long reply, so that a real model uses all of its tokens. */
const message = (length: number, seed: number): string => `Write a long story using: ${words(length - 5, seed + 100)}`;
const firstMs = (turns: Turn[]): number[] => turns.map((turn) => turn.firstMs);
const speed = (turns: Turn[]): number => median(turns.map((turn) => turn.tokensPerSecond));

/** The CPU time of the client, any server, and all work done ahead. */
async function withCpu(
  contender: Contender,
  count: number,
  turn: (index: number) => Promise<Turn>,
): Promise<[Turn[], number]> {
  const cpuMs = (): number =>
    Object.values(process.cpuUsage()).reduce((a, b) => a + b) / 1000 + (contender.otherCpuMs?.() ?? 0);
  const before = cpuMs();
  const turns = await repeated(count, async (index) => {
    await contender.pause?.();
    return turn(index);
  });
  return [turns, (cpuMs() - before) / count];
}

async function warmChat(contender: Contender, tools?: BenchTool[]): Promise<Chat> {
  const chat = await contender.open(LONG_SYSTEM, tools);
  await chat.send(message(20, 0), SHORT);
  return chat;
}

async function warm(contender: Contender, name: string, system: string = LONG_SYSTEM): Promise<Figures> {
  const chat = await contender.open(system);
  const cold = await chat.send(message(20, 0), SHORT);
  const [turns, cpu] = await withCpu(contender, name === "no reuse" ? 1 : 7, (index) =>
    chat.send(message(20, index + 1), SHORT),
  );
  return {
    "TTFT, ms": median(firstMs(turns)),
    "decode, tokens/s": speed(turns),
    "CPU ms a turn": cpu,
    "cold, s": cold.firstMs / 1000,
  };
}

async function crowd(contender: Contender): Promise<Figures> {
  const chats = await repeated(6, (index) => contender.open(words(700, index + 1)));
  for (const chat of chats) await chat.send(message(20, 0), SHORT);
  const order = [2, 0, 4, 1, 5, 3, 0, 2];
  const [turns, cpu] = await withCpu(contender, order.length, (index) =>
    chats[order[index]!]!.send(message(20, index + 1), SHORT),
  );
  return { "median TTFT, ms": median(firstMs(turns)), "CPU ms a turn": cpu };
}

async function shared(contender: Contender): Promise<Figures> {
  const [first, ...others] = await repeated(5, () => contender.open(words(900, 1)));
  await first!.send(message(20, 0), SHORT);
  const turns = await Promise.all(others.map((chat, index) => chat.send(message(20, index + 1), SHORT)));
  return { "median TTFT, ms": median(firstMs(turns)), "decode, tokens/s each": speed(turns) };
}

export const scenarios: Record<string, Scenario> = {
  warm: {
    contenders: ["kvchat", "kvchat, pauses", "kvchat, no speculation", ...INTERFACES, ...PEERS, ...TUNED, "no reuse"],
    phases: [warm],
  },
  deep: {
    contenders: ["kvchat", "kvchat, no speculation", ...PEERS],
    setup: { contextSize: 17_408, parallel: 1 },
    phases: [(contender, name) => warm(contender, name, words(15_980, 0))],
  },
  context: {
    contenders: ["kvchat", "kvchat, pauses", ...PEERS, "llama-server -fa off"],
    phases: [
      async (contender) => {
        const chat = await warmChat(contender);
        const [turns, cpu] = await withCpu(contender, 10, (index) =>
          chat.send(message(20, index + 1), { ...SHORT, context: words(300, index + 200) }),
        );
        return { "TTFT, ms": median(firstMs(turns)), "CPU ms a turn": cpu };
      },
    ],
  },
  decode: {
    contenders: ["kvchat", "kvchat, no speculation", ...PEERS, "llama-bench"],
    phases: [
      async (contender) => {
        const ask = async (index: number, temperature: number, maxTokens = 128): Promise<Turn> =>
          (await contender.open("You are a helpful assistant.")).send(QUESTIONS[index]!, { maxTokens, temperature });
        await ask(3, 0, 16);
        return { "greedy, tokens/s": speed([await ask(0, 0)]), "sampled, tokens/s": speed([await ask(1, 0.8)]) };
      },
    ],
  },
  draft: {
    contenders: ["kvchat, 135M draft", "kvchat", "kvchat, no speculation", ...PEERS],
    phases: [
      async (contender) => {
        const ask = async (index: number, temperature: number): Promise<Turn> =>
          (await contender.open("You are a helpful assistant.")).send(QUESTIONS[index]!, {
            maxTokens: 128,
            temperature,
          });
        const inAll = (turns: Turn[]): number => 1 / mean(turns.map(({ tokensPerSecond }) => 1 / tokensPerSecond));
        const speedAt = async (temperature: number): Promise<number> =>
          inAll(await repeated(QUESTIONS.length, (index) => ask(index, temperature)));
        return { "greedy, tokens/s": await speedAt(0), "sampled, tokens/s": await speedAt(0.8) };
      },
    ],
  },
  typing: {
    contenders: ["kvchat", "node-llama-cpp"],
    phases: [
      async (contender) => {
        const chat = await warmChat(contender);
        const [turns, cpu] = await withCpu(contender, 3, async (index) => {
          const typed = message(20, index + 1).split(" ");
          for (let count = 1; count <= typed.length; count++) {
            void chat.prefill!(typed.slice(0, count).join(" "));
            await setTimeout(150);
          }
          return chat.send(typed.join(" "), SHORT);
        });
        return { "TTFT after Enter, ms": median(firstMs(turns)), "CPU ms a turn": cpu };
      },
    ],
  },
  overflow: {
    contenders: ["kvchat", "kvchat, pauses", "kvchat, shift", ...PEERS, "llama-server -np 1 -fa off --cache-reuse 32"],
    setup: { contextSize: 2048 },
    phases: [
      async (contender) => {
        const chat = await contender.open("You are a helpful assistant.");
        await withCpu(contender, 16, (index) => chat.send(message(80, index), SHORT));
        const [turns, cpu] = await withCpu(contender, 10, (index) => chat.send(message(80, 16 + index), SHORT));
        const kept = mean(turns.map(({ promptTokens }) => promptTokens));
        return {
          "mean TTFT, ms": mean(firstMs(turns)),
          "worst TTFT, ms": Math.max(...firstMs(turns)),
          "tokens kept": kept,
          "CPU ms a turn": cpu,
        };
      },
    ],
  },
  crowd: {
    contenders: ["kvchat", ...INTERFACES, ...PEERS, "llama-server -fa off"],
    setup: { parallel: 2, contextSize: 2048 },
    phases: [crowd],
  },
  "crowd-defaults": { contenders: ["kvchat", ...PEERS], setup: { hasDefaultSize: true }, phases: [crowd] },
  shared: {
    contenders: ["kvchat", ...INTERFACES, ...PEERS, "llama-server -fa off"],
    setup: { parallel: 4, contextSize: 2048 },
    phases: [shared],
  },
  concurrent: {
    contenders: ["kvchat", "kvchat, no speculation", ...PEERS, ...TUNED],
    setup: { parallel: 4, contextSize: 512 },
    phases: [
      async (contender) => {
        const [first, ...chats] = await repeated(5, () => contender.open("You are a helpful assistant."));
        await first!.send("Hello", { ...SHORT, maxTokens: 8 });
        let turns: Turn[] = [];
        const elapsed = await timed(async () => {
          turns = await Promise.all(
            chats.map((chat, index) => chat.send(QUESTIONS[index]!, { ...SHORT, maxTokens: 128 })),
          );
        });
        return { "tokens/s in all": (4000 * mean(turns.map(({ generated }) => generated))) / elapsed };
      },
    ],
  },
  persist: {
    contenders: ["kvchat", "kvchat, snapshot", ...PEERS],
    setup: { parallel: 1, folder: "" },
    phases: [
      async (contender) => {
        const chat = await warmChat(contender);
        await chat.persist!();
        const bytes = await repeated(3, (index) => chat.send(message(20, index + 1), SHORT).then(chat.persist));
        return { "MB written a turn": median(bytes as number[]) / 1e6 };
      },
      async (contender) => {
        const startedAt = performance.now();
        const chat = await contender.resume!(LONG_SYSTEM);
        const opening = performance.now() - startedAt;
        return { "TTFT in a new process, ms": opening + (await chat.send(message(20, 9), SHORT)).firstMs };
      },
    ],
  },
  tools: {
    contenders: ["kvchat", ...PEERS],
    setup: { template: join(llamaCppModels, "templates/Qwen-Qwen2.5-7B-Instruct.jinja") },
    phases: [
      async (contender) => {
        const chat = await warmChat(contender, [LOOKUP]);
        const times = await repeated(10, async (index) => {
          // Untimed: it puts the call in each contender's cache, as generating it would have.
          await chat.step!(`record00${index}`, "?");
          return chat.step!(`record00${index}`, words(20, index), true);
        });
        return { "result to next token, ms": median(times) };
      },
    ],
  },
  object: {
    contenders: ["kvchat", "kvchat, no speculation", ...INTERFACES, ...PEERS],
    phases: [
      async (contender) => {
        const figures: Figures = {};
        for (const { name, request, schema } of FORMS) {
          const chat = await contender.open("You fill in forms, as JSON.");
          figures[`${name}, tokens/s`] = speed([await chat.send(request, { maxTokens: 300, temperature: 0, schema })]);
        }
        return figures;
      },
    ],
  },
  "many-tools": {
    contenders: ["kvchat", ...PEERS],
    setup: { contextSize: 8192, template: join(llamaCppModels, "templates/Qwen-Qwen2.5-7B-Instruct.jinja") },
    phases: [
      async (contender) => {
        const chat = await contender.open("You are a helpful assistant.", FIFTY_TOOLS);
        const ask = (index: number): Promise<Turn> => chat.send(message(20, index), { ...SHORT, maxTokens: 16 });
        const [cold, turns] = [await ask(0), await repeated(5, (index) => ask(index + 1))];
        return { "TTFT, ms": median(firstMs(turns)), "decode, tokens/s": speed(turns), "cold, s": cold.firstMs / 1000 };
      },
    ],
  },
  agent: {
    contenders: ["kvchat serve", "llama-server", "llama-server -fa off --cache-ram 0, slots saved"],
    setup: {
      contextSize: 8192,
      parallel: 2,
      folder: "",
      template: join(llamaCppModels, "templates/Qwen-Qwen2.5-7B-Instruct.jinja"),
    },
    phases: [agent],
  },
  rewrite: {
    contenders: [
      "kvchat",
      "kvchat, 135M draft",
      "kvchat, no speculation",
      ...PEERS,
      "node-llama-cpp, input lookup",
      "llama-server --spec-type ngram-simple",
    ],
    phases: [
      async (contender) => {
        const chat = await contender.open("You are a careful editor.");
        const request = `Copy this text, replacing Marlow with Tarbert. Change nothing else.\n\n${PASSAGE}`;
        return { "decode, tokens/s": speed([await chat.send(request, { ...SHORT, maxTokens: 140 })]) };
      },
    ],
  },
};
