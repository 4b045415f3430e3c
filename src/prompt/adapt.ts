// Rewrites a history into one that the template can show whole. Each rule looks only at neighbours, so a prompt still
// begins as the last turn's did. The texts are escaped already, and what is added here is the template's own.
import type { ToolCall } from "../core/calls";
import { digest } from "../core/digest";
import type { PromptMessage } from "../core/messages";
import type { Abilities, CallAbilities } from "./abilities";
import { inGenericFormat } from "./generic-calls";
import { isBlank } from "./placeholders";

/** Stands where a template insists on a turn that nobody took. */
const BRIDGE = "...";
const NO_RESULT = "Error: The call was not answered";

/** `messages` begin with the system prompt, if there is one. */
export function adaptHistory(messages: readonly PromptMessage[], abilities: Abilities): PromptMessage[] {
  const paired = withResultsPaired(
    abilities.reasoning ? messages : messages.map((each) => ({ ...each, reasoning: undefined })),
  );
  const { calls } = abilities;
  const withCalls = calls
    ? withIdsFitted(paired, calls).flatMap((step) => fitCalls(step, calls))
    : paired.flatMap(inGenericFormat);
  const withNotes = fitNotes(withCalls, abilities);
  const adapted = abilities.anyOrder ? withNotes : takingTurns(withNotes);
  // Templates look for a question, and would close a reply that came last.
  if (!adapted.some(({ role }) => role === "user"))
    adapted.splice(adapted[0]?.role === "system" ? 1 : 0, 0, bridge("user"));
  return adapted.at(-1)?.role === "assistant" ? [...adapted, bridge("user")] : adapted;
}

/** A message, and if it has calls, one result for each, in the same order. */
export type Step = { message: PromptMessage; results: PromptMessage[] };

/** A result that answers no call is shown as the user's text. */
function withResultsPaired(messages: readonly PromptMessage[]): Step[] {
  const steps: Step[] = [];
  for (const message of messages) {
    const last = steps.at(-1);
    if (message.role === "tool" && last) last.results.push(message);
    else steps.push({ message: message.role === "tool" ? asUsers(message) : message, results: [] });
  }
  return steps.flatMap(({ message, results: given }) => {
    const byId = (message.toolCalls ?? []).map(({ id }) => {
      const index = given.findIndex(({ toolCallId }) => toolCallId === id);
      return { id, result: index < 0 ? undefined : given.splice(index, 1)[0] };
    });
    const results = byId.map(({ id, result = given.shift() }) => ({
      role: "tool" as const,
      content: result?.content ?? NO_RESULT,
      toolCallId: id,
    }));
    return [{ message, results }, ...given.map((extra) => ({ message: asUsers(extra), results: [] }))];
  });
}

/** Some templates find a call by its id, and some clients give every call the same one. */
export function withDistinctIds(messages: readonly PromptMessage[]): PromptMessage[] {
  const uses = new Map<string, number>();
  const latest = (id: string): string => ((uses.get(id) ?? 0) > 1 ? digest(`${uses.get(id)}:${id}`).slice(0, 9) : id);
  return messages.map((message) => {
    const { toolCalls = [], toolCallId } = message;
    if (toolCallId !== undefined && latest(toolCallId) !== toolCallId)
      return { ...message, toolCallId: latest(toolCallId) };
    for (const id of new Set(toolCalls.map((call) => call.id))) uses.set(id, (uses.get(id) ?? 0) + 1);
    if (toolCalls.every(({ id }) => latest(id) === id)) return message;
    return { ...message, toolCalls: toolCalls.map((call) => ({ ...call, id: latest(call.id) })) };
  });
}

/** Also tells apart the calls of one message, which `withDistinctIds` leaves alike so that their results are found. */
function withIdsFitted(steps: readonly Step[], { anyId }: CallAbilities): Step[] {
  const uses = new Map<string, number>();
  const fit = (call: ToolCall): ToolCall => {
    const earlier = uses.get(call.id) ?? 0;
    uses.set(call.id, earlier + 1);
    const fits = earlier === 0 && (anyId ? call.id !== "" : /^[a-z\d]{9}$/i.test(call.id));
    return fits ? call : { ...call, id: digest(`${earlier} ${call.id}`).slice(0, 9) };
  };
  return steps.map(({ message, results }) => {
    const toolCalls = message.toolCalls?.map(fit);
    return {
      message: { ...message, toolCalls },
      results: results.map((result, i) => ({ ...result, toolCallId: toolCalls?.[i]?.id })),
    };
  });
}

function fitCalls({ message, results }: Step, abilities: CallAbilities): PromptMessage[] {
  const { parallel, withText } = abilities;
  const { role, content, reasoning, toolCalls } = message;
  if (!toolCalls) return [message];
  if (!withText && !isBlank(content))
    return [
      { role, content, reasoning },
      ...fitCalls({ message: { role, content: "", toolCalls }, results }, abilities),
    ];
  // Even a mark would pass for text.
  const first = withText ? message : { ...message, content: "" };
  if (parallel) return [first, ...results];
  return toolCalls.flatMap((call, index) => [
    { ...(index === 0 ? first : { role, content: "" }), toolCalls: [call] },
    ...results.slice(index, index + 1),
  ]);
}

/** Those that open the chat join the system prompt, and later ones become the user's text. */
function fitNotes(messages: readonly PromptMessage[], { system, notes }: Abilities): PromptMessage[] {
  if (system && notes) return [...messages];
  const opening = system ? [...messages, bridge("user")].findIndex(({ role }) => role !== "system") : 0;
  const prompt = opening > 0 ? [messages.slice(0, opening).reduce(joined)] : [];
  return [
    ...prompt,
    ...messages.slice(opening).map((message) => (message.role === "system" ? asUsers(message) : message)),
  ];
}

function takingTurns(messages: readonly PromptMessage[]): PromptMessage[] {
  const turns: PromptMessage[] = [];
  let speaker: PromptMessage["role"] | undefined;
  for (const message of messages) {
    const { role, toolCalls } = message;
    const last = turns.at(-1);
    const isRepeat = role === speaker && role !== "tool";
    if (isRepeat && last?.role === role && !toolCalls) {
      turns[turns.length - 1] = joined(last, message);
      continue;
    }
    if (role === "assistant" && (isRepeat || speaker === undefined)) turns.push(bridge("user"));
    if (role === "user" && (isRepeat || speaker === "tool")) turns.push(bridge("assistant"));
    turns.push(message);
    if (role !== "system") speaker = role;
  }
  return turns;
}

function joined(first: PromptMessage, second: PromptMessage): PromptMessage {
  // Unlike an array's `join`, this does not copy what has been joined so far.
  const join = (one = "", other = ""): string => (one && other ? `${one}\n\n${other}` : one + other);
  return {
    role: first.role,
    content: join(first.content, second.content),
    reasoning: join(first.reasoning, second.reasoning),
  };
}

function asUsers({ content }: PromptMessage): PromptMessage {
  return { role: "user", content };
}

function bridge(role: "user" | "assistant"): PromptMessage {
  return { role, content: BRIDGE };
}
