import type { Engine } from "../core/engine";
import { createMessage, type Message, type MessageInput } from "../core/messages";

export async function measureMessage(engine: Engine, input: MessageInput): Promise<Message> {
  return createMessage({ ...input, tokens: await countMessage(engine, input) });
}

export async function countMessage(engine: Engine, input: MessageInput): Promise<number> {
  const { content, reasoning = "", toolCalls = [] } = input;
  let tokens = 0;
  for (const text of [content, reasoning, ...toolCalls.map((call) => call.arguments)])
    if (text) tokens += await engine.countTokens(text);
  return tokens;
}
