import { once } from "node:events";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import OpenAI from "openai";
import { startOnLoopback } from "../../../test/support/llama-server";
import { stockTool } from "../../llama-tools";
import { root } from "../../shell";
import { type BenchTool, type Chat, type Contender, LOOKUP, type Setup, Stopwatch } from "./contender";

type Messages = OpenAI.ChatCompletionMessageParam[];

const TICK_MS = 10;

export function llamaServer(setup: Setup, flags: string[] = [], extraBody: object = {}): Promise<Contender> {
  const { model, contextSize, hasDefaultSize, parallel, threads, folder, template } = setup;
  const args = ["-m", model, "-t", String(threads), ...flags];
  if (!hasDefaultSize) args.push("-c", String(contextSize * (parallel ?? 1)));
  if (parallel) args.push("-np", String(parallel), "-kvu");
  if (folder) args.push("--slot-save-path", folder);
  if (template) args.push("--chat-template-file", template);
  return overHttp(setup, stockTool("llama-server"), args, extraBody);
}

export function kvchatServe(setup: Setup): Promise<Contender> {
  const { model, contextSize, parallel, threads, folder, template } = setup;
  const given = {
    model,
    threads,
    parallel,
    "context-size": contextSize,
    "cache-dir": folder,
    "chat-template": template,
  };
  const flags = Object.entries(given).flatMap(([name, value]) => (value ? [`--${name}=${value}`] : []));
  return overHttp(setup, process.execPath, [join(root, "dist/src/cli/main.js"), "serve", ...flags], {});
}

async function overHttp(
  { contextSize, folder, parallel }: Setup,
  program: string,
  args: string[],
  extraBody: object,
): Promise<Contender> {
  let { url, child } = await startOnLoopback(program, args);
  const connect = (): OpenAI => new OpenAI({ baseURL: `${url}/v1`, apiKey: "none", maxRetries: 0 });
  let client = connect();
  const slot = async (action: string, id = 0): Promise<{ n_written: number }> =>
    (
      await fetch(`${url}/slots/${id}?action=${action}`, { method: "POST", body: `{"filename":"slot${id}"}` })
    ).json() as never;
  const saved = join(folder ?? "", "messages.json");

  function chatOf(messages: Messages, tools?: readonly BenchTool[]): Chat {
    const common = {
      model: "m",
      messages,
      seed: 1,
      ...extraBody,
      ...(tools && { tools: tools.map((each) => ({ type: "function" as const, function: each })) }),
    };
    const turnSizes: number[] = [];
    let total = 0;
    return {
      async send(text, { maxTokens, temperature, schema, context }) {
        // As clients do: drop the oldest turn whenever the next might not fit.
        while (total + 1.3 * text.split(" ").length + 16 + maxTokens > contextSize) {
          messages.splice(1, 2);
          total -= turnSizes.shift()!;
        }
        const watch = new Stopwatch();
        messages.push({ role: "user", content: context ? `${context}\n\n${text}` : text });
        const stream = await client.chat.completions.create({
          ...common,
          max_tokens: maxTokens,
          temperature,
          ...(schema && { response_format: { type: "json_schema" as const, json_schema: { name: "reply", schema } } }),
          stream: true,
          stream_options: { include_usage: true },
        });
        let content = "";
        let usage: OpenAI.CompletionUsage | undefined;
        for await (const chunk of stream) {
          watch.tick(chunk.choices[0]?.delta.content);
          content += chunk.choices[0]?.delta.content ?? "";
          usage = chunk.usage ?? usage;
        }
        messages.splice(-1, 1, { role: "user", content: text }, { role: "assistant", content });
        turnSizes.push(usage!.total_tokens - total);
        total = usage!.total_tokens;
        return watch.turn(usage!.completion_tokens, usage!.prompt_tokens);
      },
      async persist() {
        writeFileSync(saved, JSON.stringify(messages));
        return (await slot("save")).n_written;
      },
      async step(id, result, replaces) {
        if (replaces) messages.length -= 2;
        if (messages.at(-1)!.role === "assistant") messages.pop();
        const call = {
          id,
          type: "function" as const,
          function: { name: LOOKUP.name, arguments: JSON.stringify({ id }) },
        };
        messages.push(
          { role: "assistant", content: "", tool_calls: [call] },
          { role: "tool", tool_call_id: id, content: result },
        );
        const startedAt = performance.now();
        await client.chat.completions.create({ ...common, max_tokens: 1 });
        return performance.now() - startedAt;
      },
    };
  }

  return {
    open: async (system, tools) => chatOf([{ role: "system", content: system }], tools),
    async resume() {
      await slot("restore");
      return chatOf(JSON.parse(readFileSync(saved, "utf8")));
    },
    server: {
      client: () => client,
      async restart(savesSlots) {
        const ids = savesSlots ? Array.from({ length: parallel ?? 1 }, (_, id) => id) : [];
        for (const id of ids) await slot("save", id);
        await Promise.all([once(child, "exit"), child.kill("SIGTERM")]);
        ({ url, child } = await startOnLoopback(program, args));
        client = connect();
        for (const id of ids) await slot("restore", id);
      },
    },
    otherCpuMs() {
      const path = `/proc/${child.pid}/stat`;
      const [user, system] = existsSync(path) ? readFileSync(path, "utf8").split(") ")[1]!.split(" ").slice(11) : [];
      return (Number(user) + Number(system)) * TICK_MS;
    },
    stop: () => Promise.all([once(child, "exit"), child.kill("SIGKILL")]),
  };
}
