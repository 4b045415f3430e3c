import type { PromptMessage } from "../core/messages";
import { toOpenAIMessage, toOpenAITool } from "../core/openai-shape";
import type { ChatTemplate, Rendering } from "../llama/chat-template";

/** What a template can show, found by trying. One that cannot may raise an error, or leave the message out in silence. */
export interface Abilities {
  system: boolean;
  /** System messages besides the system prompt. */
  notes: boolean;
  /** Roles in any order. Otherwise user and assistant take turns, and the user begins. */
  anyOrder: boolean;
  /** False if a reply's reasoning would take the place of its text. */
  reasoning: boolean;
  /** Undefined if calls have to be written in the generic format. */
  calls?: CallAbilities;
}

export interface CallAbilities {
  /** Several calls in one reply. */
  parallel: boolean;
  /** Text and calls in one reply. */
  withText: boolean;
  /** Otherwise an id must be nine letters or digits. */
  anyId: boolean;
  /** How a call begins. */
  opening?: string;
}

export const PROBE_TOOL = {
  name: "probe_tool",
  description: "Probe description",
  parameters: { type: "object", properties: { place: { type: "string", description: "Where" } }, required: ["place"] },
};

/**
 * A history from a letter for each message: s(ystem), u(ser), a(ssistant), c(all), r(esult), t(ext with a call), p(air of
 * calls), or k for a reply that had a think first. Each text is different, so that its absence shows.
 */
export function probeHistory(shape: string, idPrefix = "call0000"): PromptMessage[] {
  const due: string[] = [];
  let calls = 0;
  return Array.from(shape, (letter, index) => {
    const content = `word${index}q`;
    const role = ({ s: "system", u: "user", r: "tool" } as const)[letter] ?? "assistant";
    if (letter === "r") return { role, content, toolCallId: due.shift() };
    if (letter === "k") return { role, content, reasoning: "A thought" };
    if (!"ctp".includes(letter)) return { role, content };
    const toolCalls = Array.from({ length: letter === "p" ? 2 : 1 }, () => {
      due.push(`${idPrefix}${++calls}`);
      return { id: `${idPrefix}${calls}`, name: PROBE_TOOL.name, arguments: `{"place": "place${calls}q"}` };
    });
    return { role, content: letter === "t" ? content : "", toolCalls };
  });
}

export function renderProbe(
  template: ChatTemplate,
  history: readonly PromptMessage[],
  withTools: boolean,
): Promise<Rendering> {
  const messages = history.map((each) => ({ ...toOpenAIMessage(each), name: each.toolCallId && PROBE_TOOL.name }));
  return template.render({ messages, tools: withTools ? [toOpenAITool(PROBE_TOOL)] : [], time: 0 });
}

/** `readsCalls` says whether llama.cpp's parser understands the template's calls, and how they begin. */
export async function probeAbilities(
  template: ChatTemplate,
  hasTools: boolean,
  readsCalls: () => Promise<Pick<CallAbilities, "opening"> | undefined>,
): Promise<Abilities> {
  const shows = async (withTools: boolean, shapes: string, idPrefix?: string): Promise<boolean> => {
    for (const shape of shapes.split(" ")) {
      const history = probeHistory(shape, idPrefix);
      const texts = JSON.stringify(history).match(/(word|place)\d+q/g) ?? [];
      const { prompt = "" } = await renderProbe(template, history, withTools).catch(() => ({ prompt: undefined }));
      if (![...texts, ...(withTools ? [PROBE_TOOL.description] : [])].every((text) => prompt.includes(text)))
        return false;
    }
    return true;
  };
  const reading = (await shows(hasTools, "ucr ucrcr ucrau ucraucr")) && (hasTools ? await readsCalls() : {});
  const showsAll = (plain: string, withCalls = "", idPrefix?: string): Promise<boolean> =>
    shows(hasTools && Boolean(reading), (reading ? `${plain} ${withCalls}` : plain).trim(), idPrefix);
  const roles = {
    system: await showsAll("su suau", "sucr"),
    notes: await showsAll("ssu suasu susau uasu uaus usu", "sucrs ucrsau"),
    reasoning: await showsAll("uku"),
    anyOrder: await showsAll("uu suu uaau au sau uauu", "ucru ucruau uacr cru"),
  };
  if (!reading) return roles;
  const calls = {
    parallel: await showsAll("", "uprr uprrau"),
    withText: await showsAll("", "utr utrau utrtr"),
    anyId: await showsAll("", "ucrau", "call_some-longer-id-"),
  };
  return { ...roles, calls: { ...reading, ...calls } };
}
