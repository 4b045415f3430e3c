import { is, type Options, optional, readOptions } from "../core/checks";
import { type Engine, expectEngine, type Home } from "../core/engine";
import { templateOptions } from "../core/template-options";
import { type ReplyOptions, replyOptions } from "../turn/reply-options";
import { readTools } from "../turn/tools/tool";
import type { ContextSource } from "../turn/window/context";
import { isPolicy } from "../turn/window/policy";
import type { Setting } from "../turn/window/selector";
import { truncateHead } from "../turn/window/truncate-head";
import type { Transcript } from "./transcript";

export const behaviourOptions = {
  /** Decides which messages the model sees. Default: `truncateHead()`. */
  window: optional(isPolicy, truncateHead()),
  tools: optional(readTools, []),
  /** Called before each turn. Its text is shown just before the question, and never stored. */
  context: optional(is.callback<ContextSource>()),
  /** Reply options for every turn that does not give its own. */
  defaults: optional(readDefaults, {}),
  ...templateOptions,
};

export type ReplyDefaults = Omit<ReplyOptions, "schema" | "signal">;

function readDefaults(given: ReplyDefaults, name: string): ReplyDefaults {
  const { schema: _schema, signal: _signal, ...allowed } = replyOptions;
  readOptions(allowed, given, name, `${name}.`);
  return { ...given };
}

/** What is not saved with a conversation, and so is given again when it is opened. */
export interface Behaviour extends Options<typeof templateOptions>, Options<typeof behaviourOptions> {}

export interface Conduct {
  setting: Pick<Setting, "engine" | "policy" | "memo" | "tools" | "reasoning" | "templateVariables" | "shiftGroup">;
  context: ContextSource | undefined;
  defaults: ReplyDefaults;
}

export function conductOf(engine: Engine, { id }: Transcript, behaviour: Behaviour): Conduct {
  const { window: policy, context, defaults, ...rest } = readOptions(behaviourOptions, behaviour, "the options");
  const shiftGroup = policy.kv === "shift" ? id : undefined;
  // Work done ahead must render the prompt as the turn will.
  const { reasoning = rest.reasoning, templateVariables = rest.templateVariables } = defaults;
  const shaping = readOptions(templateOptions, { reasoning, templateVariables }, "defaults");
  return {
    setting: { engine: expectEngine(engine), policy, memo: new Map(), ...rest, ...shaping, shiftGroup },
    context,
    defaults,
  };
}

export function homeOf({ id, owner, lineage, seal, journal }: Transcript): Home {
  if (seal === undefined) return { owner, scope: owner === undefined ? lineage : undefined, cacheKey: id };
  // Only a store keeps the seal, so without one no later process could read the blobs.
  return { owner, scope: seal, isSealed: true, cacheKey: journal && id };
}
