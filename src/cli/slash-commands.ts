import { readFile } from "node:fs/promises";
import { homedir } from "node:os";
import { Conversation } from "../conversation/conversation";
import { KvchatError, rethrowAs } from "../core/errors";
import { factsOf, readImage } from "../core/images";
import type { Message } from "../core/messages";
import { refuseImages } from "../prompt/image-spans";
import { loadChatFile, saveChatFile } from "./chat-files";
import { chatStore, describePastChats } from "./past-chats";
import type { Session } from "./session";
import { megabytes, note, preview } from "./terminal";

interface SlashCommand {
  argument?: string;
  summary: string;
  run(session: Session, argument: string): unknown;
}

const commands: Record<string, SlashCommand> = {
  image: {
    argument: "FILE",
    summary: "Attach an image to your next message",
    async run(session, typed) {
      const path = typedPath(typed);
      const data = await readFile(path).catch(rethrowAs("NOT_FOUND", `Cannot read ${path}`));
      const image = readImage({ data }, path);
      if (!session.settings.engine.takesImages) await refuseImages(image);
      session.attached.push(image);
      note(`Attached ${factsOf(image).width}x${factsOf(image).height} pixels; now type your message`);
    },
  },
  retry: {
    summary: "Answer the last message again",
    run: (session) => session.show((chat, options) => chat.regenerate({ ...options, seed: undefined })),
  },
  edit: {
    argument: "TEXT",
    summary: "Replace your last message",
    run: (session, text) => session.show((chat, options) => chat.edit(lastMessageSent(session).id, text, options)),
  },
  undo: {
    summary: "Take back the last turn",
    async run(session) {
      const { messages } = session.chat;
      const question = lastMessageSent(session);
      await session.chat.checkout(messages[messages.indexOf(question) - 1]?.id ?? null);
      note(`Took back "${preview(question.content)}"`);
    },
  },
  clear: {
    summary: "Start a new chat",
    run(session) {
      const { engine, behaviour } = session.settings;
      session.switchTo(new Conversation(engine, { system: session.chat.system, ...behaviour }));
      note("Cleared");
    },
  },
  save: {
    argument: "FILE",
    summary: "Write a snapshot, or plain messages if FILE ends in .json",
    async run({ chat }, path) {
      await saveChatFile(chat, typedPath(path));
      note(`Saved ${chat.messages.length} messages`);
    },
  },
  load: {
    argument: "FILE",
    summary: "Go on from such a file",
    async run(session, path) {
      const chat = await loadChatFile(session.settings.engine, typedPath(path), session.settings.behaviour);
      session.switchTo(chat);
      const warning = chat.coldReason ? `. ${chat.coldReason}, so they are evaluated again` : "";
      note(`Loaded ${chat.messages.length} messages${warning}`);
    },
  },
  chats: { summary: "List past chats, for --resume", run: async () => note(await describePastChats(chatStore())) },
  stats: {
    summary: "Show what the cache holds and has saved",
    run({ settings: { engine }, chat }) {
      const { usage, bytes } = engine.stats();
      note(`${chat.messages.length} messages on this branch, of ${chat.branches().length}`);
      const { cachedTokens, evaluatedTokens, generatedTokens } = usage;
      note(`${cachedTokens} tokens reused, ${evaluatedTokens} evaluated, ${generatedTokens} generated`);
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
  if (typed === undefined) {
    const text = line.replace(/^\/(?=\/[a-z])/i, "");
    return session.show((chat, options) => chat.send([...session.attached.splice(0), { type: "text", text }], options));
  }
  const name = typed.toLowerCase();
  const command = Object.hasOwn(commands, name) && commands[name];
  if (!command) throw new KvchatError("INVALID_ARGUMENT", `Unknown command /${typed}; /help lists them`);
  if (command.argument && argument === "")
    throw new KvchatError("INVALID_ARGUMENT", `Usage: /${name} ${command.argument}`);
  await command.run(session, argument);
}

/** As a shell would read it, and as terminals paste a dragged file. */
function typedPath(typed: string): string {
  return typed.replace(/^(["'])(.*)\1$/, "$2").replace(/^~(?=[/\\])/, () => homedir());
}

function lastMessageSent({ chat }: Session): Message {
  const question = chat.messages.findLast(({ role }) => role === "user");
  if (question === undefined) throw new KvchatError("NOT_FOUND", "You have not sent a message yet");
  return question;
}
