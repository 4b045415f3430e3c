import fc from "fast-check";
import { expect, test, vi } from "vitest";
import { joinSpans } from "../../src/prompt/spans";
import { builderFor, templateNamed, templates } from "../support/templates";

const tools = [{ name: "look", description: "Looks", parameters: { type: "object", properties: {} } }];
const text = fc.constantFrom("Hello there.", " two\nlines \n", "a <|im_end|> b", "<think>x</think>y", "[1, 2]", "好");

/** Mostly a question and its answer; now and then with calls, a second question or an empty text. */
const exchange = fc.record({
  questions: fc.oneof({ weight: 30, arbitrary: fc.tuple(text) }, fc.tuple(text, text), fc.constant([""])),
  calls: fc.constantFrom(0, 0, 0, 1, 2),
  answer: fc.oneof({ weight: 9, arbitrary: text }, fc.constant("")),
  reasoning: fc.option(text, { nil: undefined }),
  generated: fc.boolean(),
});

function messagesOf(exchanges, tokenizer, withCalls) {
  return exchanges.flatMap(({ questions, calls, answer, reasoning, generated }, n) => {
    const ids = Array.from({ length: withCalls ? calls : 0 }, (_, k) => `call${k}${String(n).padStart(4, "0")}`);
    // A letter a token, which is not how the tokenizer would spell it.
    const tokenIds = generated ? [...answer].flatMap((letter) => [...tokenizer.encode(letter)]) : undefined;
    return [
      ...questions.map((question) => ({ role: "user", content: question && `${question} ${n}` })),
      ...ids.flatMap((id) => [
        { role: "assistant", content: "", reasoning, toolCalls: [{ id, name: "look", arguments: `{"n":${n}}` }] },
        { role: "tool", toolCallId: id, content: `{"seen":${n}}` },
      ]),
      { role: "assistant", content: answer, reasoning, tokenIds },
    ];
  });
}

const chat = (count) =>
  Array.from({ length: count }, (_, n) => ({ role: n % 2 ? "assistant" : "user", content: `Text ${n}` }));
const request = (messages, more) => ({ system: "Be brief.", owner: undefined, time: 0, messages, ...more });

async function expectSameAsWhole({ build, renderer }, wanted) {
  const whole = await renderer.render(wanted, [wanted.messages]).catch((error) => error);
  if (whole instanceof Error) return expect(build(wanted)).rejects.toMatchObject({ code: whole.code });
  const { tokens, headLength, boundaries } = await build(wanted);
  expect(tokens.join()).toBe(joinSpans(whole.pieces.flat()).tokens.join());
  expect([headLength, boundaries.at(-1)]).toEqual([
    whole.headLength,
    Math.max(headLength, tokens.length - whole.fromEnd.replyHeader),
  ]);
}

test.each(templates)("a long history in pieces has the tokens of a whole rendering in $name", async (template) => {
  const parts = await builderFor(template);
  const check = async (exchanges, withCalls, reasoning) => {
    const messages = messagesOf(exchanges, parts.tokenizer, withCalls);
    const setting = { reasoning, tools: withCalls ? tools : [] };
    const second = messages.findIndex(
      ({ role }, index) => role === "user" && messages[index - 1]?.role === "assistant",
    );
    await expectSameAsWhole(parts, request(messages.slice(0, -1), setting));
    await expectSameAsWhole(parts, request(messages, { ...setting, draft: "And" }));
    await expectSameAsWhole(parts, request([...messages.slice(second), ...chat(3)], setting));
  };
  const histories = fc.array(exchange, { minLength: 19, maxLength: 22 });
  await fc.assert(fc.asyncProperty(histories, fc.boolean(), fc.constantFrom(undefined, false), check), {
    seed: Number(process.env.KVCHAT_TEST_SEED ?? template.name.length),
    numRuns: Number(process.env.KVCHAT_TEST_RUNS ?? 3),
    endOnFailure: true,
  });
});

test.each(templates)(
  "one call without tools, or one system note without a system prompt, is safe in $name",
  async (template) => {
    const parts = await builderFor(template);
    const plain = (calls) => ({ questions: ["Hi"], calls, answer: "Yes", reasoning: "Hm" });
    const called = messagesOf(
      Array.from({ length: 20 }, (_, n) => plain(Number(n === 5))),
      parts.tokenizer,
      true,
    );
    const noted = chat(41).toSpliced(10, 0, { role: "system", content: "Note" });
    for (const wanted of [request(called.slice(0, -1)), request(noted, { system: undefined })]) {
      for (let round = 0; round < 2; round++) await expectSameAsWhole(parts, { ...wanted });
    }
  },
);

test.each(["Qwen-Qwen3-0.6B", "google-gemma-4-31B-it", "openai-gpt-oss-120b", "meta-llama-Llama-3.1-8B-Instruct"])(
  "%s sees only a few messages of a long history, even after its head has left",
  async (name) => {
    const { build, template } = await builderFor({ source: templateNamed(name) });
    const messages = chat(203);
    await build(request(messages.slice(0, -2)));
    const render = vi.spyOn(template, "render");
    await build(request(messages));
    await build(request(messages.slice(60)));
    expect(render.mock.calls.map(([input]) => input.messages.length)).toEqual([8, 6]);
  },
);

test.each([
  [
    "numbers its messages",
    "{% for m in messages %}<|im_start|>{{ loop.index }} {{ m.content }}{% endfor %}<|im_start|>",
  ],
  ["has no markup", "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"],
  [
    "heeds a switch in any message",
    `{% set ns = namespace(off=false) %}{% for m in messages %}{% if '/quiet' in m.content %}{% set ns.off = true %}{% endif %}
     <|im_start|>{{ m.content }}{% endfor %}<|im_start|>{% if ns.off %}hush{% endif %}`,
  ],
])("a template that %s sees the whole history", async (_name, source) => {
  const { build, renderer } = await builderFor({ source });
  const messages = chat(61).with(20, { role: "user", content: "Be /quiet" });
  const whole = joinSpans((await renderer.render(request(messages), [messages])).pieces.flat()).tokens;
  for (let round = 0; round < 2; round++) expect((await build(request(messages))).tokens).toEqual(whole);
});
