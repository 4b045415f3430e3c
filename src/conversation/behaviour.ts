import { is, type Options, optional, readOptions } from "../core/checks";
import { type Engine, expectEngine } from "../core/engine";
import { readTools } from "../turn/tools/tool";
import { isPolicy } from "../turn/window/policy";
import type { Setting } from "../turn/window/selector";
import { truncateHead } from "../turn/window/truncate-head";
import type { Transcript } from "./transcript";

export const behaviourOptions = {
  /** Decides which messages the model sees. Default: `truncateHead()`. */
  window: optional(isPolicy, truncateHead()),
  tools: optional(readTools, []),
  /** False switches a thinking model's reasoning off. */
  reasoning: optional(is.boolean),
};

/** What is not saved with a conversation, and so is given again when it is opened. */
export interface Behaviour extends Options<typeof behaviourOptions> {}

export function settingFor(engine: Engine, transcript: Transcript, behaviour: Behaviour): Setting {
  const { id, system, owner, createdAt: time } = transcript;
  const { window: policy, tools, reasoning } = readOptions(behaviourOptions, behaviour, "the options");
  const shiftGroup = policy.kv === "shift" ? id : undefined;
  expectEngine(engine);
  return { engine, policy, memo: new Map(), tools, reasoning, system, owner, time, cacheKey: id, shiftGroup };
}
