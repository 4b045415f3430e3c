import type { PromptRequest } from "../core/engine";
import { KvchatError } from "../core/errors";
import { Lru } from "../core/lru";
import type { ChatTemplate, ReplyFormat } from "../llama/chat-template";
import type { TokenText } from "../llama/token-text";
import { joinTokens, type Tokenizer } from "../llama/tokenizer";
import { classifySpellings, cutIntoFragments, type Fragment } from "./fragments";
import { retainGenerated } from "./generated";
import { Markup } from "./markup";
import { type Escaper, escaper, resolvePlaceholders } from "./placeholders";
import { commonLength, type Prompt } from "./prompt";
import { DRAFT_END, HEAD_END, writeTemplateInput } from "./template-input";

export interface FormattedPrompt extends Prompt {
  readonly format: ReplyFormat;
}

const MEMO_BYTES = 16 * 2 ** 20;
/** Below this, tokenizing takes less time than handing the text to another thread and back. */
const SYNC_CHARACTERS = 1024;

/** Turns messages into tokens. Only fragments that it has not met before are tokenized. */
export class PromptBuilder {
  readonly #tokenizer: Tokenizer;
  readonly #markup: Markup;
  readonly #escape: Escaper;
  readonly #memo = new Lru<string, Int32Array>(MEMO_BYTES);

  constructor(
    private readonly template: ChatTemplate,
    private readonly tokenText: TokenText,
  ) {
    this.#tokenizer = tokenText.tokenizer;
    this.#markup = new Markup(this.#tokenizer);
    this.#escape = escaper(this.#markup);
  }

  async build(request: PromptRequest): Promise<FormattedPrompt> {
    const { input, formatInput, replies } = writeTemplateInput(request, this.#escape);
    const { prompt, ...shownFormat } = await this.template.render(input);
    const format = formatInput ? await this.template.render(formatInput) : shownFormat;
    const resolved = resolvePlaceholders(prompt);
    const end = request.draft === undefined ? resolved.text.length : resolved.marks.get(DRAFT_END);
    if (end === undefined) throw new KvchatError("TEMPLATE_ERROR", "The chat template leaves out the last message");
    const text = resolved.text.slice(0, end);

    const spellings = classifySpellings({ ...resolved, text }, this.#markup);
    const anchors = replies.flatMap(({ id, ...reply }) => {
      const offset = resolved.marks.get(id);
      return offset === undefined ? [] : [{ offset, ...reply }];
    });
    const fragments = cutIntoFragments(text, spellings, retainGenerated(text, anchors, spellings, this.tokenText));
    const scope = JSON.stringify([request.owner ?? null, request.shiftGroup ?? null]);
    const opening = this.#tokenizer.addsBos ? [this.#tokenizer.bos] : [];
    const parts = await this.#encodeAll(fragments, scope);
    // The built-in templates, unlike Jinja ones, may spell out the start token themselves.
    if (parts[0]?.[0] === opening[0]) opening.pop();
    const tokens = joinTokens([opening, ...parts]);

    const locate = (offset: number): { fragment: Fragment | undefined; position: number } => {
      const index = fragments.findLastIndex(({ start }) => start <= offset);
      const position = parts.slice(0, Math.max(index, 0)).reduce((sum, part) => sum + part.length, opening.length);
      return { fragment: fragments[index], position };
    };
    // White space before the mark may be the user's own.
    const headEnd = text.slice(0, resolved.marks.get(HEAD_END) ?? 0).trimEnd().length;
    const head = locate(headEnd);
    const headLength =
      head.position + (await this.#settledLength(head.fragment, headEnd, tokens, head.position, scope));
    const turnEnd = locate(request.draft === undefined ? end - shownFormat.replyHeader.length : end).position;
    const boundaries = [headLength, turnEnd].filter((at, index) => at > (index === 0 ? 0 : headLength));
    const lastReply = anchors.at(-1)?.offset;
    const knownLength = Math.max(headLength, lastReply === undefined ? 0 : locate(lastReply).position + 1);
    return { tokens, headLength, scope, boundaries, knownLength, mayShift: request.shiftGroup !== undefined, format };
  }

  /** The tokens of text that stands by itself, with no markup in it taken as such. */
  async encodePlain(text: string, continues: boolean): Promise<Int32Array> {
    const resolved = resolvePlaceholders(this.#escape.text(text));
    const fragments = cutIntoFragments(resolved.text, classifySpellings(resolved, this.#markup), []);
    if (fragments[0]) fragments[0].continues = continues;
    return joinTokens(await this.#encodeAll(fragments));
  }

  /** How many of a fragment's tokens are the same whatever text follows `offset`. */
  async #settledLength(
    fragment: Fragment | undefined,
    offset: number,
    tokens: Int32Array,
    position: number,
    scope: string,
  ): Promise<number> {
    if (fragment === undefined || fragment.tokens) return 0;
    const [lead] = await this.#encodeAll(
      [{ ...fragment, text: fragment.text.slice(0, offset - fragment.start) }],
      scope,
    );
    const settled = lead!.length - (this.#markup.has(lead![lead!.length - 1]!) ? 0 : 1);
    return commonLength(tokens, Int32Array.from(lead!), settled, position);
  }

  /** The memo is kept apart by scope, as its speed would tell what others typed. */
  async #encodeAll(fragments: readonly Fragment[], scope?: string): Promise<ArrayLike<number>[]> {
    const parts: ArrayLike<number>[] = [];
    let allowance = SYNC_CHARACTERS;
    for (const { text, continues, tokens: retained } of fragments) {
      const key = `${scope}${continues ? "+" : " "}${text}`;
      let tokens = retained ?? this.#memo.get(key);
      if (tokens === undefined) {
        const options = { parseSpecial: true, continues };
        allowance -= text.length + 16;
        const encoded =
          allowance >= 0 ? this.#tokenizer.encode(text, options) : await this.#tokenizer.encodeAsync(text, options);
        if (allowance < 0) allowance = SYNC_CHARACTERS;
        tokens = encoded.slice();
        if (scope !== undefined) this.#memo.add(key, tokens as Int32Array, 2 * key.length + 4 * tokens.length + 200);
      }
      parts.push(tokens);
    }
    this.#memo.trim();
    return parts;
  }
}
