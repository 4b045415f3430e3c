import { join } from "node:path";
import { Conversation, fileStore } from "kvchat";
import { words } from "../../../test/support/random";
import { median, repeated, rounded, table } from "../statistics";
import { history, observe, scratchFolder, tinyEngine } from "./probes";

const SIZES = [
  { messages: 10, others: 10 },
  { messages: 10_000, others: 10 },
  { messages: 10, others: 2000 },
];
const brief = { maxTokens: 2 };
const system = words(200, 0);

/** With a file store and `cache.dir`, beside other conversations that share the system prompt and fill the caches. */
export async function erasing(): Promise<string> {
  const rows: Record<string, string[]> = {};
  for (const { messages, others } of SIZES) {
    const folder = scratchFolder();
    const engine = await tinyEngine({ cache: { dir: join(folder, "kv") } });
    const location = { store: fileStore(join(folder, "chats")), id: "c1", owner: "u" };
    for (let other = 0; other < others; other++) {
      await new Conversation(engine, { system, owner: `${other}` }).send(words(20, other), brief);
      if (other % 100 === 0) await engine.idle();
    }
    const calls: Record<string, (chat: Conversation) => Promise<unknown>> = {
      "`erase`": (chat) => chat.erase(chat.messages.at(-2)!.id),
      "`clear`": (chat) => chat.clear(),
      "`Conversation.delete`": () => Conversation.delete(engine, location),
      "`Conversation.deleteOwner`": () => Conversation.deleteOwner(engine, { store: location.store, owner: "u" }),
    };
    for (const [name, call] of Object.entries(calls)) {
      const runs = await repeated(5, async () => {
        await Conversation.delete(engine, location);
        const chat = await Conversation.create(engine, { ...location, system });
        await chat.append(history(messages - 2));
        await chat.send("And now?", brief);
        await engine.idle();
        return observe(() => call(chat));
      });
      const figures = [median(runs.map(({ ms }) => ms)), median(runs.map(({ stallMs }) => stallMs))];
      rows[name] = [...(rows[name] ?? []), figures.map(rounded).join(" / ")];
    }
    await engine.dispose();
  }
  return table(
    [
      "ms / longest stall",
      ...SIZES.map(({ messages, others }) => `${rounded(messages)} messages, ${rounded(others)} other chats`),
    ],
    Object.entries(rows).map(([name, cells]) => [name, ...cells]),
  );
}
