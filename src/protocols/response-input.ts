import * as v from "valibot";
import { MAX_MESSAGES, type MessageInput } from "../core/messages";
import { byType, type Ignore, maybe, textOr, unsupported } from "./body";
import { toolList } from "./openai-tools";
import { type InputItem, joinItems } from "./response-items";

/** Without these the history would be wrong: another provider's compaction, and results of tools that we cannot offer. */
const UNREADABLE = /^compaction|_call_output$/;

const call = { call_id: v.string(), name: v.string(), namespace: maybe(v.string()) };
const result = { call_id: v.string(), output: v.unknown() };
const typedItem = byType(
  [
    v.object({ type: v.literal("message"), role: v.string(), content: v.unknown() }),
    v.object({
      type: v.literal("reasoning"),
      content: maybe(v.array(v.unknown())),
      summary: maybe(v.array(v.object({ text: v.string() }))),
    }),
    v.object({ type: v.literal("function_call"), ...call, arguments: v.unknown() }),
    v.object({ type: v.literal("custom_tool_call"), ...call, input: v.string() }),
    v.object({ type: v.literal("function_call_output"), ...result }),
    v.object({ type: v.literal("custom_tool_call_output"), ...result }),
    v.object({ type: v.literal("additional_tools"), tools: toolList }),
    v.object({ type: v.literal("item_reference"), id: v.string() }),
  ],
  "message",
);
/** A reference may have nothing but its id. */
const item = v.pipe(
  v.looseObject({}),
  v.transform((given): unknown =>
    given.type || given.role || !given.id ? given : { ...given, type: "item_reference" },
  ),
  typedItem,
);

export const inputItems = textOr(item, (content) => ({ role: "user", content }), MAX_MESSAGES);

/** `stored` finds an earlier output item by its id. */
export async function readInput(
  items: v.InferOutput<typeof inputItems>,
  stored: (id: string) => Promise<unknown>,
  ignore: Ignore,
): Promise<MessageInput[]> {
  const whole: InputItem[] = [];
  for (const given of items) {
    const each = given.type === "item_reference" ? v.parse(item, await stored(given.id)) : given;
    if (each.type === "other" && UNREADABLE.test(each.name))
      throw unsupported("input", `: an item of type ${each.name}`);
    if (each.type === "other") ignore(`input[].${each.name}`);
    else if (each.type !== "additional_tools") whole.push(each);
  }
  return joinItems(whole);
}
