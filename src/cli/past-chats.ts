import { homedir } from "node:os";
import { join } from "node:path";
import { Journal } from "../conversation/journal";
import { Transcript } from "../conversation/transcript";
import { fileStore } from "../stores/file";
import type { Store } from "../stores/store";
import { preview } from "./terminal";

const SHOWN = 20;

export function dataFolder(): string {
  return process.env.KVCHAT_HOME || join(process.env.XDG_DATA_HOME || join(homedir(), ".local/share"), "kvchat");
}

export function chatStore(): Store {
  return fileStore(join(dataFolder(), "chats"));
}

/** A line for each of the latest chats: its id, when it was last used, and how it began. */
export async function describePastChats(store: Store): Promise<string> {
  const lines: string[] = [];
  for (const { id, updatedAt } of (await store.list({ limit: SHOWN })).conversations) {
    const opening = await Transcript.open(new Journal({ store, id }))
      .then(({ history }) => history.messages[0]?.content ?? "")
      .catch((error) => error.message);
    lines.push(`${id}  ${new Date(updatedAt).toLocaleString("sv").slice(0, 16)}  ${preview(opening)}`);
  }
  return lines.join("\n") || "No past chats";
}
