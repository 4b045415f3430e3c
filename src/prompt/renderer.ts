import type { PromptRequest } from "../core/engine";
import { KvchatError } from "../core/errors";
import { ENTRY_BYTES } from "../core/lru";
import { Memo } from "../core/memo";
import type { ChatTemplate, ReplyFormat } from "../llama/chat-template";
import type { TokenText } from "../llama/token-text";
import { joinTokens, QUICK_CHARACTERS, type Tokenizer } from "../llama/tokenizer";
import type { Abilities } from "./abilities";
import { Dialect } from "./dialect";
import { classifySpellings, cutIntoFragments, type Fragment } from "./fragments";
import { retainGenerated } from "./generated";
import { GENERIC_OPENING } from "./generic-calls";
import { type ImageLayout, PlacedImages, refuseImages } from "./image-spans";
import { Markup } from "./markup";
import { type Escaper, escaper, resolvePlaceholders } from "./placeholders";
import { commonLength, isAmongStrangers, scopeOf } from "./prompt";
import type { Span } from "./spans";
import type { WrittenInput } from "./template-input";
import {
  DRAFT_END,
  type Groups,
  HEAD_END,
  QUESTION,
  REASONING_LEFT_OUT,
  withoutPastReasoning,
  writeTemplateInput,
} from "./template-input";

/** A prompt in pieces, one for each group of messages that it was rendered from. */
export interface Rendered {
  /** All in one piece, if the template leaves no clean cut between two of the groups. */
  readonly pieces: readonly (readonly Span[])[];
  readonly headLength: number;
  /** Places, as the number of tokens after them; Infinity where there is no such place. */
  readonly fromEnd: {
    readonly replyHeader: number;
    readonly lastReply: number;
    /** Where the text of the user's last message begins, if only markup and the role's name lead up to it. */
    readonly question: number;
    /** The last run of tokens that the model generated itself. */
    readonly generated: { readonly start: number; readonly end: number };
  };
  readonly format: ReplyFormat;
}

const ROLE_LABEL = /^\s?(user|human)?:?\s{0,2}$/i;
const MEMO_BYTES = 16 * 2 ** 20;
/** What a call of the tokenizer costs, as a number of characters. */
const CALL_OVERHEAD = 16;

/** Runs the template and tokenizes the result. Only fragments that it has not met before are tokenized. */
export class Renderer {
  /** Text that the template looks for in messages, such as "/no_think", and that escaping does not hide from it. */
  readonly switches: readonly string[];
  /** Learnt from the first history that has much reasoning before its last question. */
  showsPastReasoning = false;
  readonly markup: Markup;
  readonly dialect: Dialect;
  readonly #tokenizer: Tokenizer;
  readonly #escape: Escaper;
  readonly #memo = new Memo<Int32Array>(MEMO_BYTES);

  constructor(
    private readonly template: ChatTemplate,
    readonly tokenText: TokenText,
    private readonly layOut: ImageLayout = refuseImages,
  ) {
    this.#tokenizer = tokenText.tokenizer;
    this.markup = new Markup(this.#tokenizer);
    this.dialect = new Dialect(template, this.#tokenizer);
    this.#escape = escaper(this.markup);
    this.switches = template.soughtTexts.filter((text) => this.#escape.text(text) === text);
  }

  /** Renders the request with `groups` in place of its messages. */
  async render(request: PromptRequest, groups: Groups): Promise<Rendered> {
    const shown = this.showsPastReasoning ? groups : withoutPastReasoning(groups);
    // A mark could hide a switch from a template that looks for it at the start.
    const last = request.messages.at(-1)?.content ?? "";
    const marksQuestion = isAmongStrangers(request) && !this.switches.some((text) => last.includes(text));
    const abilities = await this.dialect.abilitiesFor(request);
    const written = writeTemplateInput(request, shown, { escaper: this.#escape, abilities, marksQuestion });
    const { input, replies, groupMarks } = written;
    const { prompt, ...shownFormat } = await this.template.render(input, request.owner);
    const { marks, ...resolved } = resolvePlaceholders(prompt);
    if (shown !== groups && marks.has(REASONING_LEFT_OUT)) {
      this.showsPastReasoning = true;
      return this.render(request, groups);
    }
    const format = await this.#formatOf(request, written, shownFormat, abilities);
    const end = request.draft === undefined ? resolved.text.length : marks.get(DRAFT_END);
    if (end === undefined) throw new KvchatError("TEMPLATE_ERROR", "The chat template leaves out the last message");
    const text = resolved.text.slice(0, end);

    const spellings = classifySpellings({ ...resolved, text }, this.markup);
    const anchors = replies.flatMap(({ id, ...reply }) => {
      const offset = marks.get(id);
      return offset === undefined ? [] : [{ offset, ...reply }];
    });
    const images = await PlacedImages.from(written.images, marks, this.layOut);
    const retained = retainGenerated(text, anchors, spellings, this.tokenText);
    const fragments = cutIntoFragments(text, spellings, [...retained, ...images.runs]);
    const parts = await this.#encodeAll(fragments, request);
    // The built-in templates, unlike Jinja ones, may spell out the start token themselves.
    const { addsBos, bos } = this.#tokenizer;
    const opening = addsBos && parts[0]?.[0] !== bos ? [bos] : [];

    const fragmentAt = (offset: number): number => fragments.findLastIndex(({ start }) => start <= offset);
    const count = (from: number, to?: number): number => parts.slice(from, to).reduce((n, { length }) => n + length, 0);
    // White space before the mark may be the user's own.
    const headEnd = text.slice(0, marks.get(HEAD_END) ?? 0).trimEnd().length;
    const head = Math.max(0, fragmentAt(headEnd));
    const leadOf = (index: number, offset: number): Promise<Int32Array> =>
      this.#encodeStart(fragments[index], offset, request);
    const agreeing = (index: number, lead: Int32Array, limit: number): number =>
      commonLength(parts[index] ?? lead, lead, limit);
    const headLead = await leadOf(head, headEnd);
    // Its last token may yet merge with the text that follows, unless it is markup.
    const settled = agreeing(head, headLead, headLead.length - (this.markup.has(headLead.at(-1) ?? -1) ? 0 : 1));
    const asked = marks.get(QUESTION) ?? 0;
    const header = fragmentAt(asked - 1);
    const isBareHeader = ROLE_LABEL.test(text.slice(spellings.genuine.get(fragments[header]?.start ?? -1) ?? 0, asked));
    const question =
      asked > 0 && isBareHeader ? count(header) - agreeing(header, await leadOf(header, asked), Infinity) : Infinity;
    const replyHeader = count(fragmentAt(request.draft === undefined ? end - shownFormat.replyHeader.length : end));
    const lastReply = anchors.at(-1)?.offset;

    // A piece starts with the template's markup, so that its tokens do not depend on the text before it.
    const cuts = groupMarks.map((id) => fragmentAt(marks.get(id) ?? 0));
    const isClean = (cut: number, index: number): boolean =>
      cut > (cuts[index - 1] ?? head) && !fragments[cut]?.tokens && spellings.genuine.has(fragments[cut]?.start ?? -1);
    const starts = [0, ...(cuts.every(isClean) ? cuts : [])];
    const runs = starts.map((start, i) => joinTokens([i === 0 ? opening : [], ...parts.slice(start, starts[i + 1])]));
    // Remembered pieces may yet go in before the last two, which would move anything earlier.
    const run = fragments.findLastIndex(
      ({ tokens }, index) => tokens?.every((token) => token >= 0) && index >= (starts.at(-2) ?? 0),
    );
    const generated = run < 0 ? { start: Infinity, end: Infinity } : { start: count(run), end: count(run + 1) };
    return {
      pieces: runs.map((tokens) => images.spansOf(tokens)),
      headLength: opening.length + count(0, head) + settled,
      fromEnd: {
        replyHeader,
        lastReply: lastReply === undefined ? Infinity : count(fragmentAt(lastReply)),
        question,
        generated,
      },
      format,
    };
  }

  /** The tokens of text that stands by itself, with no markup in it taken as such. */
  async encodePlain(text: string, continues: boolean): Promise<Int32Array> {
    const resolved = resolvePlaceholders(this.#escape.text(text));
    const fragments = cutIntoFragments(resolved.text, classifySpellings(resolved, this.markup), []);
    if (fragments[0]) fragments[0].continues = continues;
    return joinTokens(await this.#encodeAll(fragments));
  }

  async #formatOf(
    { owner, tools }: PromptRequest,
    { formatInput, genericInput }: WrittenInput,
    shown: ReplyFormat,
    { calls }: Abilities,
  ): Promise<ReplyFormat> {
    const { prompt: _prompt, ...own } = formatInput
      ? await this.template.render(formatInput, owner)
      : { ...shown, prompt: "" };
    if (!genericInput) return { ...own, callOpening: tools?.length ? calls?.opening : undefined };
    const genericCalls = await (await this.dialect.genericTemplate()).render(genericInput, owner);
    return { ...own, structured: true, genericCalls, callOpening: GENERIC_OPENING };
  }

  /** The tokens of a fragment's text before `offset`, by itself. */
  async #encodeStart(fragment: Fragment | undefined, offset: number, request: PromptRequest): Promise<Int32Array> {
    const start =
      fragment && !fragment.tokens ? [{ ...fragment, text: fragment.text.slice(0, offset - fragment.start) }] : [];
    return joinTokens(await this.#encodeAll(start, request));
  }

  /** The memo is kept apart by scope, as its speed would tell what others typed. */
  async #encodeAll(fragments: readonly Fragment[], request?: PromptRequest): Promise<Int32Array[]> {
    const scope = request && scopeOf(request);
    const parts: Int32Array[] = [];
    let allowance = QUICK_CHARACTERS;
    for (const { text, continues, tokens: retained } of fragments) {
      const key = `${scope}${continues ? "+" : " "}${text}`;
      let tokens = retained ? Int32Array.from(retained) : this.#memo.get(key, request?.claim);
      if (tokens === undefined) {
        allowance -= text.length + CALL_OVERHEAD;
        const encode = allowance >= 0 ? "encode" : "encodeAsync";
        if (allowance < 0) allowance = QUICK_CHARACTERS;
        tokens = (await this.#tokenizer[encode](text, { parseSpecial: true, continues })).slice();
        if (request) this.#memo.add(key, tokens, 2 * key.length + tokens.byteLength + ENTRY_BYTES, request.claim);
      }
      parts.push(tokens);
    }
    return parts;
  }
}
