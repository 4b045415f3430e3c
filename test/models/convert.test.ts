import { expect, test } from "vitest";
import { Conversation } from "../../src";
import reference from "../fixtures/transformers-logits.json";
import { openEngine, watchDecodes } from "../support/engines";
import { REAL_MODEL } from "../support/real-model";

test("the converted model has transformers' prompt tokens, and its logits to within Q8_0's rounding", async () => {
  const engine = await openEngine(REAL_MODEL);
  const watch = watchDecodes();
  await new Conversation(engine).send(reference.message, { maxTokens: 1 });
  const [{ tokens, logits }] = watch.draws;
  expect([...tokens]).toEqual(reference.tokens);
  for (const [token, logit] of reference.likeliest) expect(Math.abs(logits[token] - logit)).toBeLessThan(0.6);
});
