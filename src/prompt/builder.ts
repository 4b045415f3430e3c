import { digest } from "../core/digest";
import type { PromptRequest } from "../core/engine";
import { isWholeHistory } from "../core/engine";
import { splitContinued } from "../core/messages";
import type { ChatTemplate, ReplyFormat } from "../llama/chat-template";
import type { TokenText } from "../llama/token-text";
import { ExchangeMemo } from "./exchanges";
import { withoutGenericTags } from "./generic-calls";
import type { ImageLayout } from "./image-spans";
import type { Markup } from "./markup";
import type { Scoped } from "./prompt";
import { isAmongStrangers, type Prompt, scopeOf } from "./prompt";
import { type Rendered, Renderer } from "./renderer";
import { joinSpans } from "./spans";

export interface FormattedPrompt {
  readonly prompt: Prompt;
  readonly format: ReplyFormat;
  /** The text of a last message that is the assistant's. It is left out of `prompt`, and the reply goes on from it. */
  readonly continued?: string;
}

/** More tokens than templates put around one message. */
const MAX_MARKUP = 24;

/** Turns requests into prompts. */
export class PromptBuilder {
  readonly renderer: Renderer;
  readonly #exchanges: ExchangeMemo;
  /** A request is measured and then generated from; this saves building it twice. */
  readonly #built = new WeakMap<PromptRequest, Promise<FormattedPrompt>>();

  constructor(template: ChatTemplate, tokenText: TokenText, layOut?: ImageLayout) {
    this.renderer = new Renderer(template, tokenText, layOut);
    this.#exchanges = new ExchangeMemo(this.renderer);
  }

  build(request: PromptRequest): Promise<FormattedPrompt> {
    const built = this.#built.get(request) ?? this.#build(request);
    this.#built.set(request, built);
    return built;
  }

  async #build(request: PromptRequest): Promise<FormattedPrompt> {
    const { messages, draft } = request;
    const { before, text } = draft === undefined ? splitContinued(messages) : { before: messages, text: "" };
    const shown = { ...request, messages: before, ...(text && { opensText: true as const }) };
    const built = assemble(shown, await this.#exchanges.render(shown), this.renderer.markup);
    return text ? { ...built, continued: built.format.genericCalls ? withoutGenericTags(text) : text } : built;
  }
}

function assemble(request: PromptRequest, rendered: Rendered, markup: Markup): FormattedPrompt {
  const { pieces, headLength, fromEnd, format } = rendered;
  const spans = joinSpans(pieces.flat());
  const { length } = spans.tokens;
  const turnEnd = length - fromEnd.replyHeader;
  const boundaries = [...(headLength > 0 ? [headLength] : []), ...(turnEnd > headLength ? [turnEnd] : [])];
  // A reply that came without its tokens has no known place, but it ends about where the new messages begin.
  const fresh = request.messages.slice(request.messages.findLastIndex(({ role }) => role === "assistant") + 1);
  const freshTokens = fresh.reduce((sum, { tokens, content }) => sum + (tokens ?? content.length) + MAX_MARKUP, 0);
  const knownLength = Math.max(headLength, length - fromEnd.lastReply + 1, request.draft ? 0 : length - freshTokens);
  const { scope, isSealed, claim, shiftGroup } = request;
  const lastStop = isAmongStrangers(request) ? wholeMessages(spans.tokens, rendered, markup) : undefined;
  // Some templates put the system prompt in a user's turn, where a guess could choose the head's end as a place to stop.
  const within = scopeOf(request) + (lastStop ? digest(spans.tokens.subarray(0, headLength)) : "");
  const conversation = isWholeHistory(request) ? undefined : request.cacheKey;
  const sharing = { scope: within, conversation, seal: isSealed ? scope : undefined, claim, lastStop };
  const mayShift = shiftGroup !== undefined;
  return { prompt: { ...spans, ...sharing, headLength, boundaries, knownLength, mayShift }, format };
}

/**
 * Lets reuse end only in the template's own text, which users' text cannot pass for, so that a guess at a stranger's
 * message is confirmed whole or not at all. It may also end within the reply that the model has just written.
 */
function wholeMessages(tokens: Int32Array, { headLength, fromEnd }: Rendered, markup: Markup): Scoped["lastStop"] {
  const { question, generated } = fromEnd;
  const isStop = (at: number): boolean => {
    const rest = tokens.length - at;
    const isInReply = rest <= generated.start && rest >= generated.end;
    return at === headLength || rest === question || isInReply || markup.has(tokens[at - 1] ?? -1);
  };
  return (length) => {
    let stop = length;
    while (stop > 0 && !isStop(stop)) stop--;
    return stop;
  };
}
