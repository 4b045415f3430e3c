// Usage: node examples/support-bot.mjs MODEL, then lines such as "u42: Where is order 1182?"
import { createInterface } from "node:readline";
import { Conversation, fileStore, loadEngine, tool } from "kvchat";
import { z } from "zod";

const engine = await loadEngine(process.argv[2], { cache: { dir: "support/kv" } });
const orders = new Map([["u42 1182", "shipped"]]);
const status = tool({
  name: "order_status",
  parameters: z.object({ order: z.number() }),
  handler: ({ order }, { owner }) => orders.get(`${owner} ${order}`) ?? "no such order",
});
const setup = { store: fileStore("support/chats"), id: "support", tools: [status] };

for await (const line of createInterface(process.stdin)) {
  const [, owner = "guest", question] = /^(?:(\w+):)?\s*(.*)/.exec(line);
  const chat = await Conversation.open(engine, { ...setup, owner }).catch((error) => {
    if (error.code !== "NOT_FOUND") throw error;
    return Conversation.create(engine, { ...setup, owner, system: "You help with orders." });
  });
  const { text, usage } = await chat.send(question, { maxTokens: 200 });
  console.log(`${text}\n(${usage.cachedTokens} of ${usage.promptTokens} tokens cached)`);
}
await engine.idle().then(() => engine.dispose());
