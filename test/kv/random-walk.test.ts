import { expect, test } from "vitest";
import { Conversation } from "../../src";
import { expectColdEqual, MEMORY_KINDS, short, tinyEngine, watchDecodes } from "../support/engines";
import { seeded, words } from "../support/random";

const SYSTEMS = [undefined, words(40, 1), words(280, 2)];
const memoryBytes = 1e6;

const cases = MEMORY_KINDS.flatMap(([kind, architecture]) => [1, 2].map((seed) => [kind, architecture, seed]));

test.each(cases)(
  "random use of %s memory (%s, seed %i) is exact and leaks nothing",
  async (_kind, architecture, seed) => {
    const engine = await tinyEngine(
      { contextSize: 640, parallel: 3, poolSize: 640, speculation: true, cache: { memoryBytes } },
      { architecture },
    );
    const watch = watchDecodes();
    const random = seeded(seed);
    const below = (limit) => Math.floor(random() * limit);
    const pick = (items) => items[below(items.length)];
    const flush = async () => {
      await engine.idle();
      // Each takes a sequence of its own, and leaves no idle work.
      const prompts = [3, 4, 5].map((seed) => ({
        system: words(20, seed),
        messages: [{ role: "user", content: "x" }],
        time: 0,
      }));
      for (const prompt of prompts) await engine.generate(prompt, { maxTokens: 1 }, {});
      await engine.idle();
      return engine.stats().bytes.live;
    };
    const clean = await flush();

    /** The model: what each conversation's current branch must be. */
    const start = () => ({
      chat: new Conversation(engine, { system: pick(SYSTEMS), owner: pick(["a", "b"]) }),
      expected: [],
    });
    const users = Array.from({ length: 6 }, start);
    const options = () => ({ ...short, maxTokens: 1 + below(8), seed: below(1000) });
    const text = () => words(1 + below(pick([10, 120])), below(50));
    const answer = async (user, kept, question, reply) => {
      user.expected = [...user.expected.slice(0, kept), question, (await reply).text];
    };
    const send = (user, extra = {}, question = text()) =>
      answer(user, user.expected.length, question, user.chat.send(question, { ...options(), ...extra }));
    const actions = {
      send,
      abort(user) {
        const controller = new AbortController();
        const after = watch.batches.length + below(3);
        watch.onBatch = () => watch.batches.length >= after && controller.abort();
        return send(user, { signal: controller.signal });
      },
      edit(user, index = 2 * below(user.expected.length / 2), question = text()) {
        return (
          user.expected.length &&
          answer(user, index, question, user.chat.edit(user.chat.messages[index].id, question, options()))
        );
      },
      regenerate: (user) =>
        user.expected.length && answer(user, -2, user.expected.at(-2), user.chat.regenerate(options())),
      fork: (user) => users.push({ chat: user.chat.fork(), expected: user.expected }),
      drop: (user) => Object.assign(user, start()),
      type: (user) => user.chat.prefill(text()),
    };

    for (let round = 0; round < 40; round++) {
      const chosen = new Set(Array.from({ length: 1 + below(5) }, () => pick(users)));
      await Promise.all([...chosen].map((user) => pick([send, send, ...Object.values(actions)])(user)));
      if (random() < 0.3) await engine.idle();
      for (const { chat, expected } of users) expect(chat.messages.map(({ content }) => content)).toEqual(expected);
      expect(engine.stats().bytes.memory).toBeLessThanOrEqual(memoryBytes);
    }

    await engine.idle();
    expect(engine.stats()).toMatchObject({
      active: 0,
      queued: 0,
      hits: { memory: expect.toSatisfy((hits) => hits > 0) },
    });
    const firstOfEachTurn = watch.draws.filter(
      ({ sampler }, index) => watch.draws.findIndex((draw) => draw.sampler === sampler) === index,
    );
    await expectColdEqual(engine.model, [...firstOfEachTurn, ...watch.draws.filter((_, index) => index % 10 === 0)]);
    expect(await flush()).toBeLessThanOrEqual(clean);
  },
);
