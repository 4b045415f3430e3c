import { parseArgs } from "node:util";
import { Conversation } from "../conversation/conversation";
import { checkGenerationOptions } from "../engine/generation-options";
import { KvchatError } from "../errors";
import { expectOneOf } from "../expect";
import { recall } from "../window/recall";
import { summarize } from "../window/summarize";
import { truncateHead } from "../window/truncate-head";
import { engineFlags, engineUsage, loadEngineFromFlags, numberFlag } from "./engine-flags";
import { Input } from "./input";
import { Session } from "./session";
import { handleLine, slashUsage } from "./slash-commands";
import { note, printable } from "./terminal";

const policies = { truncate: truncateHead, shift: () => truncateHead({ kv: "shift" }), summarize, recall };

export const usage: string = `Usage: kvchat chat --model SOURCE [options]

${engineUsage}
  --system TEXT         The system prompt
  --window POLICY       When the window is full: ${Object.keys(policies).join(", ")} (truncate)
  --temperature X       0 always picks the likeliest token (0.8)
  --max-tokens N        The longest reply
  --seed N              Makes sampling repeatable

Piped input is one message a line. In the chat:
${slashUsage()}`;

export async function run(args: string[]): Promise<void> {
  const text = { type: "string" } as const;
  const flags = { ...engineFlags, system: text, window: text, temperature: text, "max-tokens": text, seed: text };
  const { values } = parseArgs({ args, options: flags });
  const names = Object.keys(policies) as (keyof typeof policies)[];
  const window = policies[expectOneOf(values.window?.toLowerCase() ?? "truncate", "--window", names)]();
  const options = {
    temperature: numberFlag(values, "temperature"),
    maxTokens: numberFlag(values, "max-tokens"),
    seed: numberFlag(values, "seed"),
  };
  checkGenerationOptions(options);

  const engine = await loadEngineFromFlags(values);
  try {
    await converse(new Session(engine, new Conversation(engine, { system: values.system, window }), options));
  } finally {
    await engine.dispose();
  }
}

async function converse(session: Session): Promise<void> {
  const input = new Input({
    onDraft: (draft) => draft.startsWith("/") || session.prefill(draft.trim()),
    onInterrupt: () => session.interrupt(),
  });
  if (input.interactive) {
    note(`${session.engine.model.info.description}. /help lists the commands; Ctrl-D leaves.`);
    session.prefill("");
  }
  while (!session.ended) {
    const line = await input.read();
    if (line === undefined) break;
    await handleLine(session, line).catch((error) => {
      if (!(error instanceof KvchatError)) throw error;
      console.error(`kvchat: ${printable(error.message)}`);
      if (!input.interactive) process.exitCode = 1;
    });
  }
  input.close();
}
