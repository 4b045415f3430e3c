import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { Conversation, fileStore, loadEngine } from "kvchat";
import OpenAI from "openai";
import { projectorBeside } from "../../../src/models/convert/convert";
import { startOnLoopback } from "../../../test/support/llama-server";
import { png } from "../../../test/support/png";
import { stockTool } from "../../llama-tools";
import { root } from "../../shell";
import type { Plan } from "../compare";
import { Stopwatch } from "../contenders/contender";
import { table, withSpread } from "../statistics";

/** `ask` gives the time to the first token. */
type Viewer = {
  ask(text: string, image?: string): Promise<number>;
  restart(): Promise<void>;
  stop(): Promise<unknown>;
};

const SETTINGS = { temperature: 0, seed: 1 };
const PICTURE = png(1600, 1200, (x, y) =>
  Math.hypot(x - 800, y - 600) < 400 ? [220, 20, 20] : [x % 256, y % 256, 255],
);

async function inProcess({ model, threads }: Plan, folder: string): Promise<Viewer> {
  const open = async () => {
    const engine = await loadEngine(model, {
      threads,
      projector: projectorBeside(model),
      cache: { dir: join(folder, "kv") },
    });
    return {
      engine,
      chat: await Conversation.openOrCreate(engine, { store: fileStore(join(folder, "chats")), id: "a" }),
    };
  };
  let current = await open();
  return {
    async ask(text, data) {
      const content = data
        ? [
            { type: "image" as const, data },
            { type: "text" as const, text },
          ]
        : text;
      const watch = new Stopwatch();
      for await (const piece of current.chat.send(content, { ...SETTINGS, maxTokens: 16 })) watch.tick(piece);
      return watch.turn(0, 0).firstMs;
    },
    async restart() {
      await current.engine.idle();
      await current.engine.dispose();
      current = await open();
    },
    stop: () => current.engine.dispose(),
  };
}

async function served(program: string, args: string[]): Promise<Viewer> {
  let server = await startOnLoopback(program, args);
  const messages: OpenAI.ChatCompletionMessageParam[] = [];
  const stop = (): Promise<unknown> => Promise.all([once(server.child, "exit"), server.child.kill("SIGTERM")]);
  // kvchat has no such endpoint, and needs none.
  const slot = (action: string): Promise<unknown> =>
    fetch(`${server.url}/slots/0?action=${action}`, { method: "POST", body: '{"filename":"slot"}' }).then((answer) =>
      answer.text(),
    );
  return {
    async ask(text, url) {
      messages.push({
        role: "user",
        content: url
          ? [
              { type: "image_url", image_url: { url } },
              { type: "text", text },
            ]
          : text,
      });
      const [client, watch] = [new OpenAI({ baseURL: `${server.url}/v1`, apiKey: "none" }), new Stopwatch()];
      const stream = client.chat.completions.stream({ model: "m", messages, ...SETTINGS, max_tokens: 16 });
      messages.push({
        role: "assistant",
        content: await stream.on("content", (piece) => watch.tick(piece)).finalContent(),
      });
      return watch.turn(0, 0).firstMs;
    },
    async restart() {
      await slot("save");
      await stop();
      server = await startOnLoopback(program, args);
      await slot("restore");
    },
    stop,
  };
}

/** All contenders load the same two GGUFs. */
export async function images(plan: Plan): Promise<string> {
  const { model, threads, runs, only } = plan;
  const projector = projectorBeside(model);
  const llamaServer = (...flags: string[]) =>
    served(stockTool("llama-server"), [
      "-m",
      model,
      "--mmproj",
      projector,
      "-t",
      String(threads),
      "-c",
      "4096",
      "-np",
      "1",
      ...flags,
    ]);
  const serve = [
    join(root, "dist/src/cli/main.js"),
    "serve",
    "--model",
    model,
    "--projector",
    projector,
    `--threads=${threads}`,
  ];
  const contenders: Record<string, (folder: string) => Promise<Viewer>> = {
    kvchat: (folder) => inProcess(plan, folder),
    "kvchat serve": (folder) => served(process.execPath, [...serve, "--cache-dir", folder]),
    "llama-server": () => llamaServer(),
    "llama-server, slot saved": (folder) => llamaServer("--slot-save-path", folder),
  };
  const chosen = Object.entries(contenders).filter(([name]) => only.test(name));
  const times = chosen.map((): [number[], number[], number[]] => [[], [], []]);
  for (let run = 0; run < runs; run++) {
    for (const [index, [, open]] of chosen.entries()) {
      const [folder, [first, next, restarted]] = [mkdtempSync(join(tmpdir(), "kvchat-bench-")), times[index]!];
      const viewer = await open(folder);
      first.push(await viewer.ask("Describe this picture.", `data:image/png;base64,${PICTURE.toString("base64")}`));
      next.push(await viewer.ask("What colour is the circle in the middle of the picture?"));
      await viewer.restart();
      restarted.push(await viewer.ask("And what colours does the background have?"));
      await viewer.stop();
      rmSync(folder, { recursive: true });
    }
  }
  const rows = chosen.map(([name], index) => [name, ...times[index]!.map((each) => withSpread(each))]);
  return table([`${runs} runs, TTFT in ms`, "First turn", "Follow-up", "Follow-up after a restart"], rows);
}
