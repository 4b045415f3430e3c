import { jsonSchema, type ModelMessage, Output, streamText } from "ai";
import { kvchat } from "kvchat/ai-sdk";
import { ChatKvchat } from "kvchat/langchain";
import { type Contender, type Request, type Setup, Stopwatch } from "./contender";
import { openEngine } from "./kvchat";

type Plain = { role: "user" | "assistant"; content: string };
type Stream = (
  system: string,
  messages: Plain[],
  request: Request,
  onText: (text: string) => void,
) => Promise<[generated: number, prompt: number]>;

/** A caller that resends its whole history. */
function resending(stream: Stream, stop: () => Promise<void>): Contender {
  return {
    stop,
    async open(system) {
      const messages: Plain[] = [];
      return {
        async send(text, request) {
          const watch = new Stopwatch();
          const reply: Plain = { role: "assistant", content: "" };
          messages.push({ role: "user", content: text });
          const counts = await stream(system, [...messages], request, (piece) => {
            watch.tick(piece);
            reply.content += piece;
          });
          messages.push(reply);
          return watch.turn(...counts);
        },
      };
    },
  };
}

export async function aiSdk(setup: Setup): Promise<Contender> {
  const engine = await openEngine(setup);
  const model = kvchat(engine, { seed: 1 });
  const stream: Stream = async (system, messages, { maxTokens, temperature, schema }, onText) => {
    const result = streamText({
      model,
      system,
      messages: messages as ModelMessage[],
      maxOutputTokens: maxTokens,
      temperature,
      ...(schema && { output: Output.object({ schema: jsonSchema(schema) }) }),
    });
    for await (const piece of result.textStream) onText(piece);
    const { outputTokens, inputTokens } = await result.usage;
    return [outputTokens!, inputTokens!];
  };
  return resending(stream, () => engine.dispose());
}

export async function langChain(setup: Setup): Promise<Contender> {
  const engine = await openEngine(setup);
  const model = new ChatKvchat({ engine, settings: { seed: 1 } });
  const stream: Stream = async (system, messages, { schema, ...settings }, onText) => {
    let counts: [number, number] = [0, 0];
    for await (const { text, usage_metadata: usage } of await model.stream(
      [{ role: "system", content: system }, ...messages],
      { settings, schema },
    )) {
      onText(text);
      if (usage) counts = [usage.output_tokens, usage.input_tokens];
    }
    return counts;
  };
  return resending(stream, () => engine.dispose());
}
