import { expect, test } from "vitest";
import { addon } from "../../binding/load";
import { Conversation, tool } from "../../src";
import { tinyEngine, watchDecodes } from "../support/engines";
import { builderFor, modelFor, templates } from "../support/templates";

const parameters = {
  type: "object",
  properties: { city: { type: "string", description: "Where" } },
  required: ["city"],
};
const weather = tool({ name: "weather", description: "The weather", parameters });
const call = { id: "call00001", name: "weather", arguments: '{"city": "Oslo"}' };

/** What a model of this template would write for a reply: the part of the template's own rendering that its parser reads as such. */
async function wordsFor({ build, tokenizer }, request, reply) {
  const { tokens, format } = await build(request);
  const says = (text) => {
    try {
      const parse = ({ handle }, given) => JSON.parse(addon().parseReply(handle, given, false));
      const own = parse(format, text);
      const { content, tool_calls: calls = [] } = format.genericCalls ? parse(format.genericCalls, own.content) : own;
      const cities = calls.map((each) => JSON.parse(each.function.arguments).city);
      return (content ?? "").trim() === reply.content && cities.join() === (reply.toolCalls ? "Oslo" : "");
    } catch {
      return false;
    }
  };
  const anchor = request.messages.at(-1).content;
  const afterAnchor = (ids) => tokenizer.decode(ids, true).split(anchor).at(-1);
  const header = afterAnchor(tokens);
  for (const more of [{}, { draft: "" }]) {
    const after = afterAnchor((await build({ ...request, ...more, messages: [...request.messages, reply] })).tokens);
    // The reply starts where the header ends, or earlier if the history words the header differently.
    let shared = 0;
    while (shared < header.length && header[shared] === after[shared]) shared++;
    for (const start of [shared, after.lastIndexOf("<", shared)]) {
      const ids = tokenizer.encode(after.slice(start), { parseSpecial: true });
      const ending = ids.findIndex((token, index) => index > 3 && tokenizer.endsGeneration(token));
      const rest = tokenizer.decode(ids.subarray(0, ending < 0 ? undefined : ending), true);
      for (const text of [
        rest,
        `</think>${rest}`,
        rest.replace(/^.*?<\/think.*?>/s, ""),
        reply.content,
        `${format.thinkingEnd}\n${reply.toolCalls ? rest : reply.content}`,
      ]) {
        const prefixes = Array.from({ length: text.length }, (_, index) => text.slice(0, index + 1));
        const found = reply.toolCalls
          ? prefixes.findLast((prefix) => !/\s$/.test(prefix) && says(prefix))
          : prefixes.find(says);
        if (found) return found;
      }
    }
  }
  return undefined;
}

test.each(templates)("after idle work, each request evaluates only its new text in $name", async ({ source }) => {
  const parts = await builderFor({ source });
  const engine = await tinyEngine({ contextSize: 8192 }, modelFor(source).options);
  const watch = watchDecodes();
  const tools = [weather];
  const chat = new Conversation(engine, { system: "Be brief.", tools });

  const wasted = [];
  const exchange = async (input, reply) => {
    const request = { system: chat.system, messages: [...chat.messages, input], time: chat.toJSON().createdAt, tools };
    const text = await wordsFor(parts, request, { role: "assistant", ...reply });
    if (text === undefined) throw new Error(`The parser rejects the reply ${JSON.stringify(reply)}`);
    watch.force = [...engine.tokenizer.encode(text, { parseSpecial: true }), 2048];
    watch.draws = [];
    const result = await (input.role === "tool"
      ? chat.answer([{ callId: input.toolCallId, result: input.content }])
      : chat.send(input.content));
    expect([result.text.trim(), result.toolCalls.length]).toEqual([reply.content, reply.toolCalls?.length ?? 0]);
    // One token before the new text may merge with its first.
    const evaluated = engine.tokenizer.decode(watch.draws[0].tokens.subarray(result.usage.cachedTokens + 1), true);
    if (chat.messages.length > 2 && evaluated.trimStart().indexOf(input.content) > 0) wasted.push(evaluated);
    await engine.idle();
    return result;
  };
  await exchange({ role: "user", content: "Good morning" }, { reasoning: "A greeting.", content: "Hello there." });
  const { toolCalls } = await exchange(
    { role: "user", content: "How is the weather?" },
    { reasoning: "Look it up.", content: "", toolCalls: [call] },
  );
  await exchange(
    { role: "tool", toolCallId: toolCalls[0].id, content: "Cold and clear" },
    { reasoning: "Now answer.", content: "It is cold." },
  );
  await exchange({ role: "user", content: "Thank you" }, { reasoning: "Be kind.", content: "You are welcome." });
  expect(wasted).toEqual([]);
});
