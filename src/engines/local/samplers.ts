import type { PromptRequest } from "../../core/engine";
import { ENTRY_BYTES } from "../../core/lru";
import { Memo } from "../../core/memo";
import { Serials } from "../../core/serial";
import { untilAborted } from "../../core/signals";
import { linkSchemas } from "../../grammar/link";
import type { ReplyFormat } from "../../llama/chat-template";
import type { Model } from "../../llama/model";
import { Sampler, type SamplerSettings } from "../../llama/sampler";
import { scopeOf } from "../../prompt/prompt";

const MEMO_BYTES = 16 * 2 ** 20;

/** Makes the sampler for a reply, with the caller's grammar or else the one for its tools and schema. */
export class Samplers {
  readonly #linked = new Memo<string>(MEMO_BYTES);
  /** One owner's grammars are compiled one at a time, so that they leave threads free for others. */
  readonly #compiling = new Serials<string | undefined>();

  constructor(private readonly model: Model) {}

  /** Undefined if the signal is aborted first. */
  async create(
    request: PromptRequest,
    format: ReplyFormat,
    given: SamplerSettings & { signal?: AbortSignal },
  ): Promise<Sampler | undefined> {
    const { signal, ...settings } = given;
    const source = (format.genericCalls ?? format).grammar;
    if (!settings.grammar && !source) return Sampler.from(this.model, settings);
    const compile = async (): Promise<Sampler> => {
      signal?.throwIfAborted();
      if (settings.grammar)
        return Sampler.from(this.model, { ...settings, format: undefined, genericCalls: undefined });
      return Sampler.from(this.model, settings, await this.#link(source, request, signal));
    };
    const sampler = this.#compiling.run(request.owner, compile);
    return untilAborted(signal, () => sampler).catch((error) => {
      sampler.then((late) => late.dispose()).catch(() => {});
      if (signal?.aborted) return undefined;
      throw error;
    });
  }

  /** The memo is kept apart by scope, as its speed would tell which tools others have. */
  async #link(source: string, request: PromptRequest, signal: AbortSignal | undefined): Promise<string> {
    const key = `${scopeOf(request)} ${source}`;
    const known = this.#linked.get(key, request.claim);
    if (known) return known;
    const grammar = await linkSchemas(source, signal);
    this.#linked.add(key, grammar, 2 * (key.length + grammar.length) + ENTRY_BYTES, request.claim);
    return grammar;
  }
}
