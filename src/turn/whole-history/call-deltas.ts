import type { Emit } from "../../core/generation";

/** Some engines give a call only whole. After this, the deltas of every call add up to its arguments. */
export function withCallDeltas(emit: Emit): Emit {
  const streamed = new Map<string, string>();
  return (event) => {
    if (event.type === "toolCallDelta")
      streamed.set(event.call.id, (streamed.get(event.call.id) ?? "") + event.call.arguments);
    if (event.type === "toolCall") {
      const rest = event.call.arguments.slice(streamed.get(event.call.id)?.length);
      if (rest) emit({ type: "toolCallDelta", call: { ...event.call, arguments: rest } });
    }
    emit(event);
  };
}
