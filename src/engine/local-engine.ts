import { PrefixCache } from "../cache/prefix-cache";
import { contextOverflow, KvchatError } from "../errors";
import { keepAlive } from "../lifetime";
import type { ChatTemplate } from "../native/chat-template";
import type { Context } from "../native/context";
import type { Model } from "../native/model";
import { Sampler } from "../native/sampler";
import { samplingOptionNames } from "../native/sampling-options";
import { joinTokens, Tokenizer } from "../native/tokenizer";
import { TokenText } from "../output/token-text";
import { PromptBuilder } from "../prompt/builder";
import type { Prompt } from "../prompt/prompt";
import type { HitCounts } from "./admission";
import type {
  Engine,
  Generation,
  GenerationHooks,
  GenerationOptions,
  PrepareOptions,
  PromptRequest,
  Usage,
} from "./engine";
import { IdleQueue } from "./idle-queue";
import { Job } from "./job";
import { ReplyWriter } from "./reply-writer";
import { Scheduler } from "./scheduler";

export interface EngineLimits {
  contextSize: number;
  maxQueue: number;
  memoryBytes: number;
}

export interface EngineStats {
  hits: HitCounts;
  /** Sums over all turns. */
  usage: Usage;
  /** The KV state in each tier. */
  bytes: { live: number; memory: number };
  liveSequences: number;
  active: number;
  queued: number;
}

/** A model in this process, serving any number of conversations. Made by `loadEngine`. */
export class LocalEngine implements Engine {
  readonly contextSize: number;
  readonly tokenizer: Tokenizer;
  readonly #tokenText: TokenText;
  readonly #builder: PromptBuilder;
  readonly #cache: PrefixCache;
  readonly #scheduler: Scheduler;
  readonly #idleQueue: IdleQueue;
  readonly #context: Context;
  readonly #maxQueue: number;
  /** A request is measured and then generated from; this saves building it twice. */
  readonly #prompts = new WeakMap<PromptRequest, Promise<Prompt>>();
  readonly #turns = new Set<Promise<unknown>>();
  readonly #usage: Usage = { promptTokens: 0, cachedTokens: 0, evaluatedTokens: 0, generatedTokens: 0 };
  #liveBytes = 0;
  #wantsLiveBytes = false;
  #disposal: Promise<void> | undefined;

  constructor(
    readonly model: Model,
    context: Context,
    template: ChatTemplate,
    { contextSize, maxQueue, memoryBytes }: EngineLimits,
  ) {
    this.contextSize = contextSize;
    this.tokenizer = new Tokenizer(model);
    this.#tokenText = new TokenText(this.tokenizer);
    this.#builder = new PromptBuilder(template, this.#tokenText);
    this.#context = context;
    this.#maxQueue = maxQueue;
    const memory = { kind: model.info.memory, slidingWindow: model.info.slidingWindow };
    this.#cache = new PrefixCache(context, memory, memoryBytes);
    this.#scheduler = new Scheduler(context, this.#cache, () => this.#wantsLiveBytes && this.#readLiveBytes());
    this.#idleQueue = new IdleQueue(this.#cache.capacity, () => this.#untilQuiet());
  }

  async countTokens(text: string): Promise<number> {
    this.#noteRequest();
    return (await this.#builder.encodePlain(text, false)).length;
  }

  async measure(request: PromptRequest): Promise<number> {
    return (await this.#build(request)).tokens.length;
  }

  async generate(request: PromptRequest, options: GenerationOptions, hooks: GenerationHooks): Promise<Generation> {
    if (this.#turns.size >= this.#cache.capacity + this.#maxQueue) {
      throw new KvchatError(
        "QUEUE_FULL",
        `${this.#maxQueue} turns are already waiting. Retry later or raise maxQueue.`,
      );
    }
    const turn = this.#generate(request, options, hooks);
    this.#turns.add(turn);
    try {
      const generation = await turn;
      for (const name of Object.keys(this.#usage) as (keyof Usage)[]) this.#usage[name] += generation.usage[name];
      return generation;
    } finally {
      this.#turns.delete(turn);
    }
  }

  async prepare(request: PromptRequest, { signal, background }: PrepareOptions): Promise<void> {
    // The last word's tokens change as it is typed, and this memory cannot take a token back.
    const draft =
      this.#cache.needsCheckpoints && request.draft?.slice(0, Math.max(0, request.draft.lastIndexOf(" "))).trimEnd();
    const prompt = await this.#build(typeof draft === "string" ? { ...request, draft } : request);
    this.#requireOpen();
    if (prompt.tokens.length >= this.contextSize || signal.aborted) return;
    await this.#scheduler.run(new Job(prompt, { owner: request.owner, background }), signal);
  }

  whenIdle(task: () => Promise<void>, signal: AbortSignal): void {
    if (!this.#disposal) this.#idleQueue.add(task, signal);
  }

  async idle(): Promise<void> {
    do await keepAlive(this.#untilQuiet().then(() => this.#idleQueue.drained()));
    while (this.#turns.size > 0 || this.#scheduler.running || this.#idleQueue.running);
  }

  /** While the engine is busy, `bytes.live` is as of the previous call. */
  stats(): EngineStats {
    this.#requireOpen();
    if (this.#scheduler.running) this.#wantsLiveBytes = true;
    else this.#readLiveBytes();
    const { hits, active, waiting } = this.#scheduler.admission;
    return {
      hits: { ...hits },
      usage: { ...this.#usage },
      bytes: { live: this.#liveBytes, memory: this.#cache.ram.bytes },
      liveSequences: this.#cache.liveSequences,
      active: active.filter((job) => !job.ended).length,
      queued: waiting,
    };
  }

  /** Fails unfinished turns with `DISPOSED`, waits for native work and frees the model. */
  dispose(): Promise<void> {
    this.#disposal ??= (async () => {
      this.#idleQueue.clear();
      await this.#scheduler.stop(disposed());
      this.#cache.ram.clear();
      await this.#context.dispose();
      await this.model.dispose();
    })();
    return this.#disposal;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }

  async #generate(request: PromptRequest, options: GenerationOptions, hooks: GenerationHooks): Promise<Generation> {
    let prompt = await this.#build(request);
    const prefix = await this.#builder.encodePlain(options.prefix ?? "", true);
    const promptTokens = prompt.tokens.length + prefix.length;
    if (promptTokens >= this.contextSize) throw contextOverflow("The prompt", promptTokens, this.contextSize);

    const writer = new ReplyWriter(this.#tokenText, options, prefix, hooks.onEvent);
    const sampling = samplingOptionNames.map((name) => [name, options[name]]);
    const sampler = new Sampler(this.model, Object.fromEntries(sampling));
    const usage = { promptTokens, cachedTokens: 0, evaluatedTokens: 0, generatedTokens: 0 };
    try {
      sampler.accept(joinTokens([prompt.tokens, prefix]).slice(-(options.penaltyWindow ?? 64)));
      for (let first = true; ; first = false) {
        this.#requireOpen();
        const tokens = joinTokens([prompt.tokens, writer.tokens]);
        const room = Math.min(this.contextSize - 1, tokens.length + (options.maxTokens ?? Infinity));
        const output = { sampler, room, onToken: (token: number) => writer.push(token) };
        const job = new Job(
          { ...prompt, tokens },
          { owner: request.owner, background: hooks.background ?? false, output },
        );
        const end = await this.#scheduler.run(job, options.signal);
        if (first) usage.cachedTokens = job.cachedTokens ?? 0;
        usage.evaluatedTokens += job.evaluatedTokens;
        usage.generatedTokens = writer.generatedTokens;

        const shorter = end === "outOfRoom" ? await hooks.shorten?.(writer.tokens.length) : undefined;
        if (shorter) prompt = await this.#build(shorter);
        if (shorter && prompt.tokens.length + writer.tokens.length < this.contextSize) continue;
        return { ...writer.finish(end === "cancelled" ? "aborted" : "contextFull"), usage };
      }
    } finally {
      sampler.dispose();
    }
  }

  #build(request: PromptRequest): Promise<Prompt> {
    this.#noteRequest();
    const prompt = this.#prompts.get(request) ?? this.#builder.build(request);
    this.#prompts.set(request, prompt);
    return prompt;
  }

  async #untilQuiet(): Promise<void> {
    while (this.#turns.size > 0 || this.#scheduler.running) {
      await Promise.allSettled([...this.#turns, this.#scheduler.drained()]);
    }
  }

  #readLiveBytes(): void {
    this.#wantsLiveBytes = false;
    this.#liveBytes = this.#cache.liveSequences > 0 ? this.#context.usedBytes() : 0;
  }

  #requireOpen(): void {
    if (this.#disposal) throw disposed();
  }

  #noteRequest(): void {
    this.#requireOpen();
    this.#idleQueue.disturb();
  }
}

function disposed(): KvchatError {
  return new KvchatError("DISPOSED", "The engine was disposed");
}
