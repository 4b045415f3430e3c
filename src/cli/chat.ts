import { join } from "node:path";
import { parseArgs } from "node:util";
import { Conversation } from "../conversation/conversation";
import { invalid } from "../core/checks";
import { KvchatError } from "../core/errors";
import { readGenerationOptions } from "../core/generation-options";
import { engineFlags, loadEngineFromFlags } from "./engine-flags";
import { describeFlags, numberFlag, POLICY_NAMES, text, toggle, windowFlag } from "./flags";
import { Input } from "./input";
import { chatStore, dataFolder, describePastChats } from "./past-chats";
import { Session } from "./session";
import { handleLine, slashUsage } from "./slash-commands";
import { note, preview, printable } from "./terminal";

const KV_BYTES = 2 * 2 ** 30;

const flags = {
  ...engineFlags,
  system: text("TEXT", "The system prompt"),
  window: text("POLICY", `When the window is full: ${POLICY_NAMES.join(", ")} (truncate)`),
  temperature: text("X", "0 always picks the likeliest token (0.8)"),
  "max-tokens": text("N", "The longest reply"),
  seed: text("N", "Makes sampling repeatable"),
  "no-reasoning": toggle("Switches a thinking model's reasoning off"),
  resume: toggle("Goes on with a past chat (the latest)", "[ID]"),
  list: toggle("Lists past chats"),
  "no-history": toggle(`Keeps nothing; otherwise chats are kept in ${dataFolder()}`),
};

export const usage = `Usage: kvchat chat --model SOURCE [options]

${describeFlags(flags)}

Piped input is one message a line. In the chat:
${slashUsage()}`;

export async function run(args: string[]): Promise<void> {
  const { values, positionals } = parseArgs({ args, options: flags, allowPositionals: true });
  if (positionals.length > (values.resume ? 1 : 0))
    throw invalid("only options (--help lists them)", "chat", positionals.at(-1));
  if (values.list) return console.log(printable(await describePastChats(chatStore())));
  const window = windowFlag(values.window ?? "truncate");
  const behaviour = { window, ...(values["no-reasoning"] && { reasoning: false }) };
  const options = {
    temperature: numberFlag(values, "temperature"),
    maxTokens: numberFlag(values, "max-tokens"),
    seed: numberFlag(values, "seed"),
  };
  readGenerationOptions(options);
  if (values.resume && values.system !== undefined)
    throw invalid("no --system, since a chat keeps its own,", "--resume", values.system);
  const id = values.resume
    ? (positionals[0] ?? (await chatStore().list({ limit: 1 })).conversations[0]?.id)
    : undefined;
  if (values.resume && id === undefined) throw new KvchatError("NOT_FOUND", "There is no past chat to resume");

  const store = values["no-history"] ? undefined : chatStore();
  const cache = store && { dir: join(dataFolder(), "kv"), diskBytes: KV_BYTES };
  const engine = await loadEngineFromFlags(values, { cache });
  try {
    let chat = new Conversation(engine, { system: values.system, ...behaviour });
    if (id !== undefined) {
      chat = await Conversation.open(engine, { store: chatStore(), id, ...behaviour });
      const last = preview(chat.messages.at(-1)?.content ?? "");
      note(`Resumed ${id}: ${chat.messages.length} messages, the last "${last}"`);
    }
    await converse(new Session({ engine, options, behaviour, store }, store ? chat : chat.fork(), id !== undefined));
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
    note(`${session.settings.engine.model.info.description}. /help lists the commands; Ctrl-D leaves.`);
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
