import { tinyEngine, watchDecodes } from "./engines";
import { templateNamed } from "./templates";

export const CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>';

/** A real engine with a thinking, tool-calling template, whose next replies can be dictated. */
export async function scriptedModel(options = {}) {
  const engine = await tinyEngine({ chatTemplate: templateNamed("Qwen-Qwen3-0.6B"), contextSize: 4096, ...options });
  const watch = watchDecodes();
  /** A list of pieces is tokenized piece by piece, which gives other tokens than the tokenizer would. */
  const say = (...replies) => {
    const encode = (piece) => [...engine.tokenizer.encode(piece, { parseSpecial: true })];
    watch.force = replies.flatMap((reply) => [...[reply].flat().flatMap(encode), 2048]);
  };
  return { engine, watch, say };
}
