#!/usr/bin/env node
import { hasCode, KvchatError } from "../core/errors";
import { printable } from "./terminal";

interface Command {
  usage: string;
  run(args: string[]): Promise<void>;
}

/** Imported on demand, so that each command pays only for itself. */
const commands: Record<string, { summary: string; load(): Promise<Command> }> = {
  chat: { summary: "Chat with a model in the terminal", load: () => import("./chat.js") },
  serve: { summary: "Serve a model over OpenAI's HTTP API", load: () => import("./serve.js") },
  models: { summary: "List, fetch or remove downloaded models", load: () => import("./models.js") },
  inspect: { summary: "Check and describe a saved conversation", load: () => import("./inspect.js") },
  doctor: { summary: "Show the binary, devices and threads in use", load: () => import("./doctor.js") },
  build: { summary: "Compile the addon, for this CPU or for a GPU", load: () => import("./build.js") },
};

function overview(): string {
  const lines = Object.entries(commands).map(([name, { summary }]) => `  ${name.padEnd(9)}${summary}`);
  return `Usage: kvchat <command> [options]\n\n${lines.join("\n")}\n\nkvchat <command> --help lists a command's options.`;
}

async function main([name = "--help", ...args]: string[]): Promise<void> {
  if (name === "--help" || name === "-h") return console.log(overview());
  const command = Object.hasOwn(commands, name) && (await commands[name]?.load());
  if (!command) throw new KvchatError("INVALID_ARGUMENT", `Unknown command "${name}".\n${overview()}`);
  if (args.includes("--help") || args.includes("-h")) return console.log(command.usage);
  await command.run(args);
}

// A reader such as `head` has seen enough.
process.stdout.on("error", (error) => process.exit(hasCode(error, "EPIPE") ? 0 : 1));

main(process.argv.slice(2)).catch((error) => {
  const expected = error instanceof KvchatError || String(error.code).startsWith("ERR_PARSE_ARGS");
  console.error(`kvchat: ${printable(expected ? error.message : error.stack)}`);
  process.exit(1);
});
