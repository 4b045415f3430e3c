import type OpenAI from "openai";
import { words } from "../../test/support/random";
import type { Contender } from "./contenders/contender";
import { timed } from "./statistics";
import { FIFTY_TOOLS } from "./structured";

const STEPS = 10;
const RESTART_BEFORE = 6;
/** With the tools, this makes the longest prompt that leaves the steps room in a window of 8,192. */
const SYSTEM = words(4550, 1);
const TOOLS = FIFTY_TOOLS.slice(0, 10);

/** Every server gets the same history, whatever its model wrote. So each also evaluates the calls, which it would have generated. */
export async function agent({ server }: Contender, name: string): Promise<Record<string, number>> {
  const messages: OpenAI.ChatCompletionMessageParam[] = [
    { role: "system", content: SYSTEM },
    { role: "user", content: "Explain at length what the records say." },
  ];
  const waited = { "first step, s": 0, "other steps, s": 0, "titles, s": 0, "restart and its step, s": 0 };
  let promptTokens = 0;
  const ask = async (
    own: Pick<OpenAI.ChatCompletionCreateParams, "messages" | "tools" | "max_tokens">,
  ): Promise<void> => {
    const { usage } = await server!.client().chat.completions.create({ model: "m", temperature: 0, ...own });
    promptTokens ||= usage!.prompt_tokens;
  };
  for (let step = 0; step < STEPS; step++) {
    const part = step === 0 ? "first step, s" : step === RESTART_BEFORE ? "restart and its step, s" : "other steps, s";
    waited[part] += await timed(async () => {
      if (step === RESTART_BEFORE) await server!.restart(name.includes("slots saved"));
      await ask({ messages, max_tokens: 24, tools: TOOLS.map((each) => ({ type: "function", function: each })) });
    });
    const title = [
      { role: "system" as const, content: `Write a title. ${words(100, 2)}` },
      { role: "user" as const, content: words(20, step) },
    ];
    if (step < STEPS - 1) waited["titles, s"] += await timed(() => ask({ messages: title, max_tokens: 8 }));
    const call = {
      id: `record00${step}`,
      type: "function" as const,
      function: { name: TOOLS[step]!.name, arguments: "{}" },
    };
    messages.push(
      { role: "assistant", content: "", tool_calls: [call] },
      { role: "tool", tool_call_id: call.id, content: words(200, 10 + step) },
    );
  }
  const seconds = Object.entries(waited).map(([part, milliseconds]) => [part, milliseconds / 1000] as const);
  return {
    "in all, s": seconds.reduce((sum, [, each]) => sum + each, 0),
    ...Object.fromEntries(seconds),
    "first prompt, tokens": promptTokens,
  };
}
