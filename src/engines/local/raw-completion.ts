import { randomUUID } from "node:crypto";
import { invalid, is, isOwner, isText, type Options, optional, readOptions } from "../../core/checks";
import { claimFor } from "../../core/claims";
import type { Engine, GenerationHooks, PromptRequest, Watcher } from "../../core/engine";
import { contextOverflow } from "../../core/errors";
import type { Generation } from "../../core/generation";
import { type GenerationOptions, generationOptions } from "../../core/generation-options";
import { Reply, type ReplyResult } from "../../core/reply";
import { withSignals } from "../../core/signals";
import { timingsOf } from "../../core/timings";
import { expectTokens } from "../../llama/arguments";
import type { ReplyFormat } from "../../llama/chat-template";
import { joinTokens, type Tokenizer } from "../../llama/tokenizer";
import type { FormattedPrompt } from "../../prompt/builder";
import { scopeOf } from "../../prompt/prompt";

const ownOptions = {
  /** Prompts of one owner reuse each other's tokens. Without one, nothing is reused. */
  owner: isOwner,
  /** Reads spellings such as `<|fim_prefix|>` as control tokens. Never set it for users' text. */
  parseSpecial: optional(is.boolean, false),
};
export interface CompleteOptions extends GenerationOptions, Options<typeof ownOptions> {}

export type TextCompletion = Pick<ReplyResult, "text" | "logprobs" | "stopReason" | "stopString" | "usage" | "timings">;

/** Generates from a prompt that is already built. */
export type RawGenerate = (
  formatted: FormattedPrompt,
  request: PromptRequest,
  options: GenerationOptions,
  hooks: GenerationHooks,
) => Promise<Generation>;

type Parts = { engine: Pick<Engine, "contextSize"> & { tokenizer: Tokenizer }; generate: RawGenerate };

const PLAIN: ReplyFormat = {
  replyHeader: "",
  grammar: "",
  structured: false,
  reasons: false,
  thinkingEnd: "",
  preserved: [],
  stops: [],
};

export function completeText(
  { engine, generate }: Parts,
  prompt: string | Int32Array,
  options: CompleteOptions,
  { scope, ...watcher }: Watcher & { scope?: string },
): Reply<undefined, TextCompletion> {
  const startedAt = performance.now();
  return new Reply(async (onEvent, aborted) => {
    readOptions({ ...generationOptions, ...ownOptions }, options, "complete's options");
    const { owner, parseSpecial, signal, ...generation } = options;
    const tokens = await tokensOf(prompt, engine, parseSpecial ?? false);
    // A raw prompt has no messages to reuse whole, so a stranger could confirm guesses at it token by token.
    const home = {
      owner,
      scope: scope ?? (owner === undefined ? randomUUID() : undefined),
      claim: claimFor(owner, []),
    };
    const request = { ...home, system: undefined, messages: [], time: 0 };
    const sharing = { scope: scopeOf(request), claim: home.claim, headLength: 0, knownLength: 0, mayShift: false };
    // Prompts that differ mostly do so near their ends, and some models can resume only at a boundary.
    const boundaries = tokens.length > 1 ? [tokens.length - 1] : [];
    const formatted = { prompt: { tokens, media: [], boundaries, ...sharing }, format: PLAIN };
    const result = await withSignals([aborted, signal], (either) =>
      generate(formatted, request, { ...generation, signal: either }, { ...watcher, onEvent }),
    );
    const { text, logprobs, stopReason, stopString, usage } = result;
    return {
      text,
      ...(logprobs && { logprobs }),
      stopReason,
      ...(stopString && { stopString }),
      usage,
      timings: timingsOf([result], startedAt),
    };
  });
}

async function tokensOf(
  prompt: string | Int32Array,
  { tokenizer, contextSize }: Parts["engine"],
  parseSpecial: boolean,
): Promise<Int32Array> {
  const isTokens = prompt instanceof Int32Array;
  const tokens = isTokens
    ? expectTokens(prompt).slice()
    : await tokenizer.encodeUpTo(isText(prompt, "the prompt"), 2 * contextSize + 1, { parseSpecial });
  if (tokens.length >= contextSize) throw contextOverflow("The prompt", tokens.length, contextSize);
  const stray = tokens.find((token) => token < 0 || token >= tokenizer.size);
  if (stray !== undefined) throw invalid(`tokens from 0 to ${tokenizer.size - 1}`, "the prompt", stray);
  const needsStart = !isTokens && tokenizer.addsBos && tokens[0] !== tokenizer.bos;
  if (tokens.length === 0 && !needsStart) throw invalid("some text", "the prompt", prompt);
  return needsStart ? joinTokens([[tokenizer.bos], tokens]) : tokens;
}
