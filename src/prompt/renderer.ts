import type { PromptRequest } from "../core/engine";
import { KvchatError } from "../core/errors";
import { ENTRY_BYTES, Lru } from "../core/lru";
import type { ChatTemplate, ReplyFormat } from "../llama/chat-template";
import type { TokenText } from "../llama/token-text";
import { joinTokens, type Tokenizer } from "../llama/tokenizer";
import { classifySpellings, cutIntoFragments, type Fragment } from "./fragments";
import { retainGenerated } from "./generated";
import { Markup } from "./markup";
import { type Escaper, escaper, resolvePlaceholders } from "./placeholders";
import { commonLength, scopeOf } from "./prompt";
import { type Span, textSpan } from "./spans";
import {
  DRAFT_END,
  type Groups,
  HEAD_END,
  REASONING_LEFT_OUT,
  withoutPastReasoning,
  writeTemplateInput,
} from "./template-input";

/** A prompt in pieces, one for each group of messages that it was rendered from. */
export interface Rendered {
  /** All in one piece, if the template leaves no clean cut between two of the groups. */
  readonly pieces: readonly (readonly Span[])[];
  readonly headLength: number;
  /** How many tokens before the end the reply's header begins, and the last generated reply (Infinity if none). */
  readonly fromEnd: { readonly replyHeader: number; readonly lastReply: number };
  readonly format: ReplyFormat;
}

const MEMO_BYTES = 16 * 2 ** 20;
/** Below this, tokenizing takes less time than handing the text to another thread and back. */
const SYNC_CHARACTERS = 1024;
/** What a call of the tokenizer costs, as a number of characters. */
const CALL_OVERHEAD = 16;

/** Runs the template and tokenizes the result. Only fragments that it has not met before are tokenized. */
export class Renderer {
  /** Text that the template looks for in messages, such as "/no_think", and that escaping does not hide from it. */
  readonly switches: readonly string[];
  /** Learnt from the first history that has much reasoning before its last question. */
  showsPastReasoning = false;
  readonly #tokenizer: Tokenizer;
  readonly #markup: Markup;
  readonly #escape: Escaper;
  readonly #memo = new Lru<string, Int32Array>(MEMO_BYTES);

  constructor(
    private readonly template: ChatTemplate,
    readonly tokenText: TokenText,
  ) {
    this.#tokenizer = tokenText.tokenizer;
    this.#markup = new Markup(this.#tokenizer);
    this.#escape = escaper(this.#markup);
    this.switches = template.soughtTexts.filter((text) => this.#escape.text(text) === text);
  }

  /** Renders the request with `groups` in place of its messages. */
  async render(request: PromptRequest, groups: Groups): Promise<Rendered> {
    const shown = this.showsPastReasoning ? groups : withoutPastReasoning(groups);
    const { input, formatInput, replies, groupMarks } = writeTemplateInput(request, shown, this.#escape);
    const { prompt, ...shownFormat } = await this.template.render(input, request.owner);
    const { marks, ...resolved } = resolvePlaceholders(prompt);
    if (shown !== groups && marks.has(REASONING_LEFT_OUT)) {
      this.showsPastReasoning = true;
      return this.render(request, groups);
    }
    const format = formatInput ? await this.template.render(formatInput, request.owner) : shownFormat;
    const end = request.draft === undefined ? resolved.text.length : marks.get(DRAFT_END);
    if (end === undefined) throw new KvchatError("TEMPLATE_ERROR", "The chat template leaves out the last message");
    const text = resolved.text.slice(0, end);

    const spellings = classifySpellings({ ...resolved, text }, this.#markup);
    const anchors = replies.flatMap(({ id, ...reply }) => {
      const offset = marks.get(id);
      return offset === undefined ? [] : [{ offset, ...reply }];
    });
    const fragments = cutIntoFragments(text, spellings, retainGenerated(text, anchors, spellings, this.tokenText));
    const scope = scopeOf(request);
    const parts = await this.#encodeAll(fragments, scope);
    // The built-in templates, unlike Jinja ones, may spell out the start token themselves.
    const { addsBos, bos } = this.#tokenizer;
    const opening = addsBos && parts[0]?.[0] !== bos ? [bos] : [];

    const fragmentAt = (offset: number): number => fragments.findLastIndex(({ start }) => start <= offset);
    const count = (from: number, to?: number): number => parts.slice(from, to).reduce((n, { length }) => n + length, 0);
    // White space before the mark may be the user's own.
    const headEnd = text.slice(0, marks.get(HEAD_END) ?? 0).trimEnd().length;
    const head = Math.max(0, fragmentAt(headEnd));
    const [headFragment, headTokens] = [fragments[head], parts[head]];
    const settled =
      headFragment && headTokens ? await this.#settledLength(headFragment, headTokens, headEnd, scope) : 0;
    const replyHeader = count(fragmentAt(request.draft === undefined ? end - shownFormat.replyHeader.length : end));
    const lastReply = anchors.at(-1)?.offset;

    // A piece starts with the template's markup, so that its tokens do not depend on the text before it.
    const cuts = groupMarks.map((id) => fragmentAt(marks.get(id) ?? 0));
    const isClean = (cut: number, index: number): boolean =>
      cut > (cuts[index - 1] ?? head) && !fragments[cut]?.tokens && spellings.genuine.has(fragments[cut]?.start ?? -1);
    const starts = [0, ...(cuts.every(isClean) ? cuts : [])];
    const runs = starts.map((start, i) => joinTokens([i === 0 ? opening : [], ...parts.slice(start, starts[i + 1])]));
    return {
      pieces: runs.map((tokens) => [textSpan(tokens)]),
      headLength: opening.length + count(0, head) + settled,
      fromEnd: { replyHeader, lastReply: lastReply === undefined ? Infinity : count(fragmentAt(lastReply)) },
      format,
    };
  }

  /** The tokens of text that stands by itself, with no markup in it taken as such. */
  async encodePlain(text: string, continues: boolean): Promise<Int32Array> {
    const resolved = resolvePlaceholders(this.#escape.text(text));
    const fragments = cutIntoFragments(resolved.text, classifySpellings(resolved, this.#markup), []);
    if (fragments[0]) fragments[0].continues = continues;
    return joinTokens(await this.#encodeAll(fragments));
  }

  /** How many of a fragment's tokens are the same whatever text follows `offset`. */
  async #settledLength(fragment: Fragment, tokens: Int32Array, offset: number, scope: string): Promise<number> {
    if (fragment.tokens) return 0;
    const start = { ...fragment, text: fragment.text.slice(0, offset - fragment.start) };
    const lead = joinTokens(await this.#encodeAll([start], scope));
    return commonLength(tokens, lead, lead.length - (this.#markup.has(lead.at(-1) ?? -1) ? 0 : 1));
  }

  /** The memo is kept apart by scope, as its speed would tell what others typed. */
  async #encodeAll(fragments: readonly Fragment[], scope?: string): Promise<Int32Array[]> {
    const parts: Int32Array[] = [];
    let allowance = SYNC_CHARACTERS;
    for (const { text, continues, tokens: retained } of fragments) {
      const key = `${scope}${continues ? "+" : " "}${text}`;
      let tokens = retained ? Int32Array.from(retained) : this.#memo.get(key);
      if (tokens === undefined) {
        allowance -= text.length + CALL_OVERHEAD;
        const encode = allowance >= 0 ? "encode" : "encodeAsync";
        if (allowance < 0) allowance = SYNC_CHARACTERS;
        tokens = (await this.#tokenizer[encode](text, { parseSpecial: true, continues })).slice();
        if (scope !== undefined) this.#memo.add(key, tokens, 2 * key.length + tokens.byteLength + ENTRY_BYTES);
      }
      parts.push(tokens);
    }
    this.#memo.trim();
    return parts;
  }
}
