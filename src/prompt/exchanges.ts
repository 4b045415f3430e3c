import { digest } from "../core/digest";
import type { PromptRequest } from "../core/engine";
import { ENTRY_BYTES, Lru } from "../core/lru";
import { Memo } from "../core/memo";
import type { PromptMessage } from "../core/messages";
import { toOpenAIMessage } from "../core/openai-shape";
import { withDistinctIds } from "./adapt";
import { scopeOf } from "./prompt";
import type { Rendered, Renderer } from "./renderer";
import { joinSpans, type Span } from "./spans";
import { hasToolUse } from "./template-input";

/** The messages from a question to its final reply. */
type Exchange = readonly PromptMessage[];

/** Fewer than this are rendered whole in about the time that looking them up would take. */
const MIN_EXCHANGES = 16;
/** Templates treat the newest ones apart: they keep their reasoning, or put the tools before the last. */
const NEWEST = 2;
/** Some templates take quadratic time, and the event loop waits for each rendering to be tokenized. */
const AT_ONCE = 16;
const MAX_TRIALS = 256;
const MEMO_BYTES = 16 * 2 ** 20;

/**
 * Renders a long history at the cost of a short one. Most templates write an earlier exchange the same way whatever
 * stands around it, so its spans are remembered, and the template sees only the first, the newest and unknown ones.
 * Each template is first tried on a made-up history. One that fails, say by numbering calls, always sees everything.
 */
export class ExchangeMemo {
  readonly #spans = new Memo<readonly Span[]>(MEMO_BYTES);
  readonly #digests = new WeakMap<PromptMessage, string>();
  readonly #trials = new Lru<string, Promise<boolean>>(MAX_TRIALS);

  constructor(private readonly renderer: Renderer) {}

  async render(given: PromptRequest): Promise<Rendered> {
    const request = { ...given, messages: withDistinctIds(given.messages) };
    const exchanges = splitIntoExchanges(request.messages);
    const isSafe = exchanges.length >= MIN_EXCHANGES && (await this.#allowsPieces(request));
    const inPieces = isSafe && (await this.#renderPieces(request, exchanges));
    return inPieces || this.renderer.render(request, [request.messages]);
  }

  async #renderPieces(request: PromptRequest, [first = [], ...rest]: Exchange[]): Promise<Rendered | undefined> {
    const { system, tools, reasoning, templateVariables, time, claim } = request;
    const usesTools = hasToolUse(request);
    const setting = digest(
      JSON.stringify([scopeOf(request), system, tools, usesTools, reasoning, templateVariables, time]),
    );
    const newest = rest.splice(-NEWEST);
    const earlier = rest.map((messages) => {
      const key = setting + messages.map((message) => this.#digestOf(message)).join("");
      return { messages, key, spans: this.#spans.get(key, claim) };
    });
    for (const unknown = earlier.filter(({ spans }) => !spans); ; ) {
      const batch = unknown.splice(0, AT_ONCE);
      const groups = [first, ...batch.map(({ messages }) => messages), ...newest];
      const { pieces, ...rendered } = await this.renderer.render(request, groups);
      if (pieces.length < groups.length) return undefined;
      for (const [index, exchange] of batch.entries()) {
        exchange.spans = pieces[index + 1] ?? [];
        const bytes = exchange.spans.reduce((sum, { key }) => sum + key.byteLength + ENTRY_BYTES, exchange.key.length);
        this.#spans.add(exchange.key, exchange.spans, bytes, claim);
      }
      const middle = earlier.map(({ spans = [] }) => spans);
      if (unknown.length === 0) return { ...rendered, pieces: pieces.toSpliced(1, batch.length, ...middle) };
    }
  }

  #digestOf(message: PromptMessage): string {
    const known = this.#digests.get(message);
    if (known) return known;
    const made = digest(JSON.stringify([toOpenAIMessage(message), message.tokenIds]));
    if (Object.isFrozen(message)) this.#digests.set(message, made);
    return made;
  }

  async #allowsPieces({ system, messages, tools, reasoning, templateVariables }: PromptRequest): Promise<boolean> {
    // Remembered spans would keep whole images alive.
    if (messages.some(({ parts }) => parts)) return false;
    const asked = messages.filter(({ role }) => role === "user" || role === "system");
    if (this.renderer.switches.some((text) => asked.some(({ content }) => content.includes(text)))) return false;
    const hasCalls = messages.some(({ role, toolCalls }) => role === "tool" || toolCalls);
    const hasNote = asked.some(({ role }) => role === "system");
    const kind = {
      reasoning,
      templateVariables,
      hasSystem: system !== undefined,
      hasTools: Boolean(tools?.length),
      hasCalls,
      hasNote,
    };
    const key = digest(JSON.stringify(kind));
    const trial = this.#trials.get(key) ?? this.#passes(trialRequests(kind)).catch(() => false);
    this.#trials.add(key, trial, 1);
    this.#trials.trim();
    return trial;
  }

  async #passes(requests: readonly PromptRequest[]): Promise<boolean> {
    const tokensOf = (rendered?: Rendered): string => joinSpans(rendered?.pieces.flat() ?? []).tokens.join();
    for (const request of requests) {
      const inPieces = await this.#renderPieces(request, splitIntoExchanges(request.messages));
      if (tokensOf(inPieces) !== tokensOf(await this.renderer.render(request, [request.messages]))) return false;
    }
    return true;
  }
}

/** Anything irregular, such as two questions in a row, stays within one exchange. */
function splitIntoExchanges(messages: readonly PromptMessage[]): Exchange[] {
  const exchanges: PromptMessage[][] = [[]];
  for (const [index, message] of messages.entries()) {
    const followsReply = messages[index - 1]?.role === "assistant" && !messages[index - 1]?.toolCalls;
    if (followsReply && message.role === "user" && message.content.trim() !== "") exchanges.push([]);
    exchanges.at(-1)?.push(message);
  }
  return exchanges;
}

type Kind = Record<"hasSystem" | "hasTools" | "hasCalls" | "hasNote", boolean> &
  Pick<PromptRequest, "reasoning" | "templateVariables">;
const TRIAL_TOOL = { name: "look", description: "Looks.", parameters: { type: "object", properties: {} } };

/**
 * One history at four lengths, so that each exchange is remembered from one rendering and used in others. The first,
 * fourth and fifth are plain, so one rendering sees no call or system note though the history has them.
 */
function trialRequests({ hasSystem, hasTools, hasCalls, hasNote, ...options }: Kind): PromptRequest[] {
  const messages: PromptMessage[] = [];
  const ends: number[] = [];
  for (let n = 0; n < 6; n++) {
    ends.push(messages.push({ role: "user", content: `Question ${n}` }));
    if (hasNote && n === 1) messages.push({ role: "system", content: "Note" });
    const call = { id: `call0000${n}`, name: "look", arguments: "{}" };
    if (hasCalls && [1, 2, 5].includes(n)) {
      messages.push({ role: "assistant", content: "", reasoning: `Why ${n}`, toolCalls: [call] });
      messages.push({ role: "tool", toolCallId: call.id, content: `Result ${n}` });
    }
    messages.push({ role: "assistant", content: `Answer ${n}`, reasoning: `Thought ${n}` });
  }
  const setting = { system: hasSystem ? "System" : undefined, owner: undefined, time: 0, ...options };
  const tools = hasTools ? [TRIAL_TOOL] : [];
  return [...ends.slice(3), -1].map((end) => ({ ...setting, tools, messages: messages.slice(0, end) }));
}
