import { type Options, optional, readOptions } from "../core/checks";
import { type Engine, expectEngine, type Home } from "../core/engine";
import { templateOptions } from "../core/template-options";
import { readTools } from "../turn/tools/tool";
import { isPolicy } from "../turn/window/policy";
import type { Setting } from "../turn/window/selector";
import { truncateHead } from "../turn/window/truncate-head";
import type { Transcript } from "./transcript";

export const behaviourOptions = {
  /** Decides which messages the model sees. Default: `truncateHead()`. */
  window: optional(isPolicy, truncateHead()),
  tools: optional(readTools, []),
  ...templateOptions,
};

/** What is not saved with a conversation, and so is given again when it is opened. */
export interface Behaviour extends Options<typeof templateOptions>, Options<typeof behaviourOptions> {}

export type Conduct = Pick<
  Setting,
  "engine" | "policy" | "memo" | "tools" | "reasoning" | "templateVariables" | "shiftGroup"
>;

export function conductOf(engine: Engine, { id }: Transcript, behaviour: Behaviour): Conduct {
  const { window: policy, ...rest } = readOptions(behaviourOptions, behaviour, "the options");
  const shiftGroup = policy.kv === "shift" ? id : undefined;
  return { engine: expectEngine(engine), policy, memo: new Map(), ...rest, shiftGroup };
}

export function homeOf({ id, owner, lineage, seal, journal }: Transcript): Home {
  if (seal === undefined) return { owner, scope: owner === undefined ? lineage : undefined, cacheKey: id };
  // Only a store keeps the seal, so without one no later process could read the blobs.
  return { owner, scope: seal, isSealed: true, cacheKey: journal && id };
}
