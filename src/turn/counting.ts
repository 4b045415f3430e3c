import type { Engine } from "../core/engine";
import type { Generation } from "../core/generation";
import { breathe } from "../core/lifetime";
import {
  createMessage,
  type Message,
  type MessageInput,
  type ReadMessage,
  readMessageInput,
  type Timings,
} from "../core/messages";
import { imagesOf } from "../core/parts";

/** Below this, counting all of a message takes no time to speak of. */
const LONG_MESSAGE = 2 ** 16;

/** Throws `CONTEXT_OVERFLOW` for a message that is far longer than the window, without counting all of it. */
export async function refuseIfHopeless(engine: Engine, message: MessageInput): Promise<void> {
  if (message.content.length > LONG_MESSAGE)
    await engine.refuseIfHopeless?.({ owner: undefined, system: undefined, messages: [message], time: 0 });
}

export async function measureMessage(engine: Engine, input: MessageInput): Promise<Message> {
  return createMessage({ ...(input as ReadMessage), tokens: await countMessage(engine, input) });
}

export async function countMessage(engine: Engine, input: MessageInput): Promise<number> {
  const { content, reasoning, toolCalls = [] } = input;
  let tokens = 0;
  for (const text of [content, reasoning, ...toolCalls.map((call) => call.arguments)])
    if (text) tokens += await engine.countTokens(text);
  for (const image of imagesOf(input)) tokens += (await engine.countImage?.(image)) ?? 0;
  return tokens;
}

/** For messages that are kept before the model has seen them. A damaged image would fail every later turn. */
export async function checkImages(engine: Engine, messages: readonly MessageInput[]): Promise<void> {
  for (const image of messages.flatMap(imagesOf)) await engine.checkImage?.(image);
}

export async function replyMessage(engine: Engine, reply: Generation, timings: Timings): Promise<Message> {
  const { text: content, reasoning, toolCalls, stopReason, usage, tokenIds } = reply;
  const calls = toolCalls && { toolCalls: Object.freeze(toolCalls) };
  const written = { role: "assistant" as const, content, ...(reasoning && { reasoning }), ...calls };
  // An endpoint may report no usage, or count hidden reasoning, which is never sent back and so takes no room.
  const tokens = tokenIds?.length ?? Math.min(usage.generatedTokens || Infinity, await countMessage(engine, written));
  return createMessage({ ...written, tokens, stopReason, timings, tokenIds });
}

/** Checks and measures any number of messages, sharing the event loop. */
export async function measureInputs(engine: Engine, inputs: readonly MessageInput[]): Promise<Message[]> {
  const messages: Message[] = [];
  for (const [index, input] of inputs.entries()) {
    messages.push(await measureMessage(engine, readMessageInput(input, `message ${index + 1}`)));
    await breathe();
  }
  await checkImages(engine, messages);
  return messages;
}
