import type { PromptRequest } from "../core/engine";
import type { ChatTemplate, ReplyFormat } from "../llama/chat-template";
import type { TokenText } from "../llama/token-text";
import { ExchangeMemo } from "./exchanges";
import { type Prompt, scopeOf } from "./prompt";
import { type Rendered, Renderer } from "./renderer";
import { joinSpans } from "./spans";

export type FormattedPrompt = { readonly prompt: Prompt; readonly format: ReplyFormat };

/** More tokens than templates put around one message. */
const MAX_MARKUP = 24;

/** Turns requests into prompts. */
export class PromptBuilder {
  readonly renderer: Renderer;
  readonly #exchanges: ExchangeMemo;
  /** A request is measured and then generated from; this saves building it twice. */
  readonly #built = new WeakMap<PromptRequest, Promise<FormattedPrompt>>();

  constructor(template: ChatTemplate, tokenText: TokenText) {
    this.renderer = new Renderer(template, tokenText);
    this.#exchanges = new ExchangeMemo(this.renderer);
  }

  build(request: PromptRequest): Promise<FormattedPrompt> {
    const built = this.#built.get(request) ?? this.#exchanges.render(request).then((parts) => assemble(request, parts));
    this.#built.set(request, built);
    return built;
  }
}

function assemble(request: PromptRequest, { pieces, headLength, fromEnd, format }: Rendered): FormattedPrompt {
  const spans = joinSpans(pieces.flat());
  const { length } = spans.tokens;
  const turnEnd = length - fromEnd.replyHeader;
  const boundaries = [...(headLength > 0 ? [headLength] : []), ...(turnEnd > headLength ? [turnEnd] : [])];
  // A reply that came without its tokens has no known place, but it ends about where the new messages begin.
  const fresh = request.messages.slice(request.messages.findLastIndex(({ role }) => role === "assistant") + 1);
  const freshTokens = fresh.reduce((sum, { tokens, content }) => sum + (tokens ?? content.length) + MAX_MARKUP, 0);
  const knownLength = Math.max(headLength, length - fromEnd.lastReply + 1, request.draft ? 0 : length - freshTokens);
  const mayShift = request.shiftGroup !== undefined;
  return { prompt: { ...spans, headLength, scope: scopeOf(request), boundaries, knownLength, mayShift }, format };
}
