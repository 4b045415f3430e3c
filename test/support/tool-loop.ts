import { expect } from "vitest";

/** In Qwen's format, with reasoning, which most clients do not send back. */
export const callOf = (name, input) =>
  `<think>\nI will look.\n</think>\n\n<tool_call>\n{"name": "${name}", "arguments": ${JSON.stringify(input).replace(":", ": ")}}\n</tool_call>`;

export const CITIES = ["Oslo", "Lima", "Pune"];
export const ANSWER = "It is cold everywhere.";
export const LOOP = [...CITIES.map((city) => callOf("weather", { city })), `<think>\nDone.\n</think>\n\n${ANSWER}`];

/** Each step after the first has found all of the prompt before it in the cache, but for the header of the reply. */
export function expectWarm(steps: { prompt: number; cached: number }[]) {
  expect(steps).toHaveLength(LOOP.length);
  for (const [index, { cached }] of steps.slice(1).entries())
    expect(cached).toBeGreaterThanOrEqual(steps[index].prompt - 4);
}
