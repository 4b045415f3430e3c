import { isDeepStrictEqual } from "node:util";
import { expectArray, expectObject, invalid } from "../core/checks";
import { KvchatError } from "../core/errors";
import { type MessageInput, readMessageInput, unansweredCalls } from "../core/messages";
import { imagesOf } from "../core/parts";
import { resultFields } from "../turn/tools/run-calls";
import type { TurnOutcome } from "../turn/turn";
import { lastQuestion, viewWith } from "../turn/window/history-view";
import { type Change, chain, type History } from "./history";

/** Where a turn goes in the tree of messages, and what it adds before its reply. */
export type Placement = { parent: string | null; inputs: readonly MessageInput[] };

export interface ToolAnswer {
  callId: string;
  /** Goes to the model as JSON, unless it is a string. */
  result: unknown;
}

/** Every result answers a call of the reply before it, and nothing else follows until all are answered. */
export function atEnd(history: History, inputs: readonly MessageInput[]): Placement {
  let due = unansweredCalls(history.view()).map(({ id }) => id);
  for (const { role, toolCallId = "", toolCalls = [] } of inputs) {
    if (role === "tool" && !due.includes(toolCallId))
      throw invalid("the id of a call that awaits its result", "a tool's result", toolCallId);
    if (role !== "tool" && due.length > 0) throw awaitingResults(due);
    due = role === "tool" ? due.toSpliced(due.indexOf(toolCallId), 1) : toolCalls.map(({ id }) => id);
  }
  return { parent: history.head, inputs };
}

export function answers(history: History, given: readonly ToolAnswer[]): Placement {
  const inputs = expectArray(given, "answers").map((answer) => {
    const { callId, result } = expectObject(answer, "an answer");
    return readMessageInput({ role: "tool", toolCallId: callId, ...resultFields(result) }, "an answer");
  });
  const view = history.view();
  const placement = atEnd(history, inputs);
  const missing = unansweredCalls(view).filter(({ id }) => !inputs.some(({ toolCallId }) => toolCallId === id));
  if (missing.length > 0) throw awaitingResults(missing.map(({ id }) => id));
  if (inputs.length === 0 && view.at(-1)?.role !== "tool")
    throw new KvchatError("INVALID_ARGUMENT", "No tool call awaits an answer");
  return placement;
}

export function edit(history: History, messageId: string, changes: Omit<MessageInput, "role">): Placement {
  const { message, parent } = history.find(messageId);
  if (message.role !== "user") throw invalid("a user's message (for a reply, use regenerate)", "edit", message.role);
  const { content, pinned = message.pinned, metadata = message.metadata } = changes;
  const parts = changes.parts ?? (message.parts && [...imagesOf(message), { type: "text" as const, text: content }]);
  return { parent, inputs: [readMessageInput({ role: "user", content, parts, pinned, metadata }, "the message")] };
}

export function regeneration(history: History): Placement {
  const question = lastQuestion(history.view());
  if (question?.role !== "user") throw new KvchatError("INVALID_ARGUMENT", "There is no user message to answer");
  return { parent: question.id, inputs: [] };
}

/** What a turn changes in the history. */
export function changeOf(history: History, { parent, inputs }: Placement, { added, window }: TurnOutcome): Change {
  // The window is saved at the question, so that a regeneration starts from it. After `answer` it is saved at the
  // first result, since work ahead may have saved another one past the question.
  const at = inputs[0]?.role === "tool" ? added[0] : lastQuestion(viewWith(added, history.view(parent)));
  const hasMoved = at && !isDeepStrictEqual(window, history.windowAt(parent));
  return { ...chain(parent, added), windows: hasMoved ? [{ at: at.id, window }] : [] };
}

function awaitingResults(ids: string[]): KvchatError {
  return new KvchatError("INVALID_ARGUMENT", `The calls ${ids.join(", ")} await their results; give them to answer()`);
}
