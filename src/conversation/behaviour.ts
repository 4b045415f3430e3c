import type { Engine } from "../core/engine";
import { expectEngine } from "../core/engine";
import { expectBoolean, expectFunction } from "../core/expect";
import { readTools, type Tool } from "../turn/tools/tool";
import type { WindowPolicy } from "../turn/window/policy";
import type { Setting } from "../turn/window/selector";
import { truncateHead } from "../turn/window/truncate-head";
import type { Transcript } from "./transcript";

/** What is not saved with a conversation, and so is given again when it is opened. */
export interface Behaviour {
  /** Decides which messages the model sees. Default: `truncateHead()`. */
  window?: WindowPolicy;
  tools?: readonly Tool[];
  /** False switches a thinking model's reasoning off. */
  reasoning?: boolean;
}

export const behaviourNames: readonly (keyof Behaviour)[] = ["window", "tools", "reasoning"];

const DEFAULT_WINDOW = truncateHead();

export function settingFor(
  engine: Engine,
  transcript: Transcript,
  { window = DEFAULT_WINDOW, tools = [], reasoning }: Behaviour,
): Setting {
  expectFunction(window?.select, "window.select");
  const { id, system, owner, createdAt } = transcript;
  return {
    engine: expectEngine(engine),
    policy: window,
    memo: new Map(),
    tools: readTools(tools),
    reasoning: reasoning === undefined ? undefined : expectBoolean(reasoning, "reasoning"),
    system,
    owner,
    time: createdAt,
    cacheKey: id,
    ...(window.kv === "shift" && { shiftGroup: id }),
  };
}
