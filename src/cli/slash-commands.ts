import type { Message } from "../conversation/message";
import { KvchatError } from "../errors";
import type { Session } from "./session";
import { megabytes, note, preview } from "./terminal";

interface SlashCommand {
  argument?: string;
  summary: string;
  run(session: Session, argument: string): unknown;
}

const commands: Record<string, SlashCommand> = {
  retry: {
    summary: "Answer the last message again",
    run: (session) => session.show(session.chat.regenerate({ ...session.options, seed: undefined })),
  },
  edit: {
    argument: "TEXT",
    summary: "Replace your last message",
    run: (session, text) => session.show(session.chat.edit(lastQuestion(session).id, text, session.options)),
  },
  undo: {
    summary: "Take back the last turn",
    async run(session) {
      const { messages } = session.chat;
      const question = lastQuestion(session);
      await session.chat.checkout(messages[messages.indexOf(question) - 1]?.id ?? null);
      note(`Took back "${preview(question.content)}"`);
    },
  },
  clear: {
    summary: "Start over",
    async run(session) {
      await session.chat.clear();
      note("Cleared");
    },
  },
  stats: {
    summary: "Show what the cache holds and has saved",
    run({ engine, chat }) {
      const { usage, bytes } = engine.stats();
      note(`${chat.messages.length} messages on this branch, of ${chat.branches().length}`);
      note(
        `${usage.cachedTokens} tokens reused, ${usage.evaluatedTokens} evaluated, ${usage.generatedTokens} generated`,
      );
      note(`KV state: ${megabytes(bytes.live)} live, ${megabytes(bytes.memory)} in the RAM tier`);
    },
  },
  help: { summary: "List these commands", run: () => note(slashUsage()) },
  exit: {
    summary: "Leave (or Ctrl-D)",
    run(session) {
      session.ended = true;
    },
  },
};

export function slashUsage(): string {
  const lines = Object.entries(commands).map(([name, { argument = "", summary }]) => {
    return `  ${`/${name} ${argument}`.padEnd(22)}${summary}`;
  });
  return [...lines, "  Ctrl-C stops a reply. Start a message with // to send one slash."].join("\n");
}

/** Runs a line as a command, or sends it. A path such as /etc/hosts is a message. */
export async function handleLine(session: Session, line: string): Promise<void> {
  const [, typed, argument = ""] = /^\/([a-z]+)(?:\s+(.*))?$/is.exec(line) ?? [];
  if (typed === undefined) return session.show(session.chat.send(line.replace(/^\/(?=\/[a-z])/i, ""), session.options));
  const name = typed.toLowerCase();
  if (!Object.hasOwn(commands, name))
    throw new KvchatError("INVALID_ARGUMENT", `Unknown command /${typed}; /help lists them`);
  const command = commands[name]!;
  if (command.argument && argument === "")
    throw new KvchatError("INVALID_ARGUMENT", `Usage: /${name} ${command.argument}`);
  await command.run(session, argument);
}

function lastQuestion({ chat }: Session): Message {
  const question = chat.messages.findLast(({ role }) => role === "user");
  if (question === undefined) throw new KvchatError("NOT_FOUND", "You have not sent a message yet");
  return question;
}
