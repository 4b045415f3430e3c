import { isDeepStrictEqual } from "node:util";
import type { ToolCall, ToolDefinition } from "../core/calls";
import { isArgumentObject } from "../core/calls";
import type { PromptRequest } from "../core/engine";
import { readImage } from "../core/images";
import type { JsonObject } from "../core/json";
import { type PromptMessage, unansweredCalls } from "../core/messages";
import { toOpenAIMessage, toOpenAITool } from "../core/openai-shape";
import type { PartInput } from "../core/parts";
import type { TemplateInput } from "../llama/chat-template";
import type { Abilities } from "./abilities";
import { adaptHistory } from "./adapt";
import { genericInstructions, withoutGenericTags } from "./generic-calls";
import type { MarkedImage } from "./image-spans";
import { type Escaper, mark, markStart } from "./placeholders";
import { forTemplate } from "./template-schema";

/** The mark at the first text that is not the system prompt's. */
export const HEAD_END = 0;
export const DRAFT_END = 1;
/** Stands for reasoning that was left out. */
export const REASONING_LEFT_OUT = 2;
/** The mark at the text of a last message that is the user's, or of a draft. */
export const QUESTION = 3;
const EMPTY_REPLY = 4;
/** Above the marks of groups and replies. */
const FIRST_IMAGE = 2 ** 30;
const JSON_STRING = /("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?/g;

/** What templates look up in a tool's definition. */
const SCHEMA_WORDS = /^(type|function|name|description|parameters|properties|required|items|enum|object|array|string)$/;

const MUCH_REASONING = 2 ** 16;
const LEFT_OUT = mark(REASONING_LEFT_OUT);

/** A history's messages, in runs whose starts are marked. */
export type Groups = readonly (readonly PromptMessage[])[];

export type MarkedReply = { id: number; text: string; tokens: readonly number[] };

export interface WrittenInput {
  input: TemplateInput;
  /** The input that gives the reply's grammar and parser, if `input` does not. */
  formatInput: TemplateInput | undefined;
  /** The same for the generic format, if the reply may have such calls. */
  genericInput: TemplateInput | undefined;
  replies: MarkedReply[];
  images: MarkedImage[];
  /** The mark at the start of each group but the first. */
  groupMarks: number[];
}

/** Most templates drop the reasoning of earlier turns. If there is a great deal, this spares them the reading of it. */
export function withoutPastReasoning(groups: Groups): Groups {
  const messages = groups.flat();
  const question = messages.findLastIndex(({ role }) => role === "user");
  const past = new Set(messages.filter(({ reasoning }, index) => reasoning && index < question));
  if ([...past].reduce((sum, { reasoning = "" }) => sum + reasoning.length, 0) < MUCH_REASONING) return groups;
  return groups.map((group) => group.map((each) => (past.has(each) ? { ...each, reasoning: LEFT_OUT } : each)));
}

export function hasToolUse({ tools = [], messages }: PromptRequest): boolean {
  return tools.length > 0 || messages.some(({ toolCalls }) => toolCalls);
}

/** Escapes every text in a request, and marks the places that the builder must find in the rendering. */
export function writeTemplateInput(
  request: PromptRequest,
  groups: Groups,
  { escaper, abilities, marksQuestion }: { escaper: Escaper; abilities: Abilities; marksQuestion: boolean },
): WrittenInput {
  const { toolChoice = "auto", time } = request;
  const tools = (request.tools ?? []).map(tamedTool);
  const schema = request.schema && forTemplate(request.schema);
  const isGeneric = !abilities.calls && hasToolUse(request);
  const hide = (text: string): string => escaper.text(isGeneric ? withoutGenericTags(text) : text);
  const hideName = (text: string): string => escaper.name(isGeneric ? withoutGenericTags(text) : text);
  const groupMarks = groups.slice(1).map((_, index) => EMPTY_REPLY + 1 + index);
  const hideInJson = (json: string, isName: (text: string, isKey: boolean) => boolean): string =>
    json.replace(JSON_STRING, (whole, literal, colon = "") => {
      const text = JSON.parse(literal);
      const hidden = isName(text, colon !== "") ? hideName(text) : hide(text);
      return hidden === text ? whole : JSON.stringify(hidden) + colon;
    });
  const replies: MarkedReply[] = [];
  const hideReply = (text: string, tokens: readonly number[] | undefined): string => {
    const id = EMPTY_REPLY + groups.length + replies.length;
    if (tokens === undefined || text.trim() === "") return hide(text);
    replies.push({ id, text: text.trimStart(), tokens });
    return markStart(hide(text), id);
  };
  const images: MarkedImage[] = [];
  const hidePart = (part: PartInput, index: number, parts: readonly PartInput[]): string => {
    if (part.type === "text") return (parts[index - 1]?.type === "text" ? "\n" : "") + hide(part.text);
    const id = FIRST_IMAGE + images.length;
    images.push({ id, image: readImage(part, "An image") });
    return `${mark(id)}\uFFFC`;
  };
  const hideCall = (call: ToolCall): ToolCall => ({
    id: hide(call.id),
    name: hideName(call.name),
    arguments: hideInJson(asObjectText(call.arguments), (_text, isKey) => isKey),
  });

  const hideMessage = ({
    role,
    content,
    parts,
    reasoning,
    toolCalls,
    toolCallId,
    tokenIds,
  }: PromptMessage): PromptMessage => {
    // Some templates refuse an empty reply, as an aborted one may be; a mark is enough for them.
    const isEmptyReply = role === "assistant" && content.trim() === "" && !toolCalls;
    return {
      role,
      reasoning: reasoning === LEFT_OUT ? reasoning : reasoning && hideReply(reasoning, tokenIds),
      content: isEmptyReply
        ? content + mark(EMPTY_REPLY)
        : (parts?.map(hidePart).join("") ?? hideReply(content, tokenIds)),
      toolCalls: toolCalls?.map(hideCall),
      toolCallId: toolCallId && hide(toolCallId),
    };
  };

  const hidden = groups.flatMap((group, index) => markFirst(group.map(hideMessage), groupMarks[index - 1]));
  if (request.draft !== undefined) {
    const [due] = unansweredCalls(hidden);
    hidden.push({ role: due ? "tool" : "user", content: hide(request.draft) + mark(DRAFT_END), toolCallId: due?.id });
  }
  if (marksQuestion && hidden.at(-1)?.role === "user" && hidden.at(-1)?.content.trim())
    hidden.push(...markFirst(hidden.splice(-1), QUESTION));
  markFirst(hidden, HEAD_END);

  // The prompt has every tool, escaped. The grammar needs them as they are, and only those that may be called.
  const described = JSON.stringify([tools.map(toOpenAITool), schema]);
  const shown = hideInJson(described, namesInSchemas(described));
  const [shownTools, shownSchema] = JSON.parse(shown);
  const named = typeof toolChoice === "object" ? toolChoice.name : undefined;
  const callable = tools.filter(({ name }) => (named ?? name) === name).map(toOpenAITool);
  const instructions = isGeneric && tools.length > 0 ? [genericInstructions(shownTools)] : [];
  const system = [...(request.system === undefined ? [] : [hide(request.system)]), ...instructions];
  if (system.length > 0) hidden.unshift({ role: "system", content: system.join("\n\n") });

  const { templateVariables, reasoning, parallelCalls } = request;
  const common = {
    messages: withToolNames(adaptHistory(hidden, abilities)),
    time,
    reasoning,
    variables: templateVariables && JSON.parse(hideInJson(JSON.stringify(templateVariables), () => false)),
    opensText: request.opensText,
    parallelCalls,
    toolChoice: isGeneric ? undefined : typeof toolChoice === "string" ? toolChoice : ("required" as const),
  };
  const isReplied = request.draft === undefined;
  const needsOwnFormat =
    isReplied &&
    (isGeneric ? !isDeepStrictEqual(shownSchema ?? undefined, schema) : shown !== JSON.stringify([callable, schema]));
  const mayCall = isGeneric && isReplied && tools.length > 0 && toolChoice !== "none";
  return {
    input: { ...common, tools: isGeneric ? [] : shownTools, schema: shownSchema ?? undefined },
    formatInput: needsOwnFormat ? { ...common, tools: isGeneric ? [] : callable, schema } : undefined,
    genericInput: mayCall
      ? { messages: [{ role: "user", content: "" }], tools: callable, parallelCalls, time }
      : undefined,
    replies,
    images,
    groupMarks,
  };
}

const tamedTools = new WeakMap<ToolDefinition, ToolDefinition>();

function tamedTool(tool: ToolDefinition): ToolDefinition {
  const tamed = tamedTools.get(tool) ?? { ...tool, parameters: forTemplate(tool.parameters) };
  tamedTools.set(tool, tamed);
  return tamed;
}

/** Templates and llama.cpp parse a past call's arguments, which a client may have sent back cut off. */
function asObjectText(text: string): string {
  return isArgumentObject(text) ? text : JSON.stringify({ unparsed: text });
}

/** Some templates show a result under its tool's name. */
function withToolNames(messages: readonly PromptMessage[]): JsonObject[] {
  const names = new Map<string, string>();
  return messages.map((message) => {
    for (const { id, name } of message.toolCalls ?? []) names.set(id, name);
    return { ...toOpenAIMessage(message), name: message.toolCallId && names.get(message.toolCallId) };
  });
}

function markFirst(messages: PromptMessage[], id: number | undefined): PromptMessage[] {
  if (messages[0] && id !== undefined) messages[0] = { ...messages[0], content: markStart(messages[0].content, id) };
  return messages;
}

/** A value may name a key, as in `required`, and the two must still be equal. */
function namesInSchemas(json: string): (text: string) => boolean {
  const keys = new Set(
    Array.from(json.matchAll(JSON_STRING), ([, literal = "", colon]) => colon && JSON.parse(literal)),
  );
  return (text) => !SCHEMA_WORDS.test(text) && (keys.has(text) || /^[\w.-]+$/.test(text));
}
