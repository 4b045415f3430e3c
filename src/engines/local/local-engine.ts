import { Alarm } from "../../core/alarm";
import { expectString } from "../../core/checks";
import { isVoid } from "../../core/claims";
import type { Engine, GenerationHooks, PrepareOptions, PromptRequest, Snapshots, Watcher } from "../../core/engine";
import { enginesWithKv } from "../../core/erasure";
import { contextOverflow } from "../../core/errors";
import type { Emit } from "../../core/generation";
import { addUsage, emptyUsage, type Generation, type Usage } from "../../core/generation";
import { type GenerationOptions, readGenerationOptions } from "../../core/generation-options";
import type { ImagePart } from "../../core/images";
import { type Pending, settled } from "../../core/lifetime";
import type { Reply } from "../../core/reply";
import type { Fingerprint } from "../../core/saved-kv";
import type { BlobStore } from "../../kv/blobs/blob-store";
import { BlobTier } from "../../kv/blobs/blob-tier";
import type { BlobStats } from "../../kv/blobs/deadlines";
import type { Memory } from "../../kv/memory";
import { PrefixCache } from "../../kv/prefix-cache";
import { Transfer } from "../../kv/transfer";
import type { ChatTemplate } from "../../llama/chat-template";
import type { Context } from "../../llama/context";
import type { Model } from "../../llama/model";
import { TokenText } from "../../llama/token-text";
import { Tokenizer } from "../../llama/tokenizer";
import { type FormattedPrompt, PromptBuilder } from "../../prompt/builder";
import { refuseImages } from "../../prompt/image-spans";
import { countIfHopeless, countPlain } from "../../prompt/long-text";
import type { Prompt } from "../../prompt/prompt";
import { reusableLength } from "../../prompt/prompt";
import { cellsOf } from "../../prompt/spans";
import type { HitCounts } from "../../scheduler/admission";
import { GrammarDrafter } from "../../scheduler/grammar-drafter";
import { Job, type JobEnd } from "../../scheduler/job";
import { Scheduler } from "../../scheduler/scheduler";
import { type Drafter, Speculator } from "../../scheduler/speculator";
import type { Vision } from "../../scheduler/vision";
import { BaseEngine } from "../base-engine";
import { notePromise, shareCommonBudget } from "./common-budget";
import { type GenerationParts, generateLocally } from "./local-generation";
import { type CompleteOptions, completeText, type RawGenerate, type TextCompletion } from "./raw-completion";
import { Samplers } from "./samplers";
import { samplingDefaults } from "./sampling-defaults";
import { WaitingRoom } from "./waiting-room";

/** Roughly how many times longer an image's tokens take than as many of text. */
const ENCODING_COST = 8;

/** The engine owns all of these. */
export interface EngineParts {
  model: Model;
  context: Context;
  memory: Memory;
  template: ChatTemplate;
  drafter: Drafter | undefined;
  vision: Vision | undefined;
  blobs: { store: BlobStore; fingerprint: Fingerprint } | undefined;
  fingerprint(): Promise<Fingerprint>;
  contextSize: number;
  poolSize: number;
  /** What the pool takes of the CPU's memory when it is full. */
  poolBytes: number;
  maxQueue: number;
  /** Undefined for a share of the common budget. */
  memoryBytes: number | undefined;
}

export interface EngineStats {
  hits: HitCounts;
  /** Sums over all turns. */
  usage: Usage;
  /** The KV state in each tier. */
  bytes: { live: number; memory: number };
  /** The traffic of the disk or S3 tier, if there is one. */
  blobs?: BlobStats;
  liveSequences: number;
  active: number;
  queued: number;
}

/** A model in this process, serving any number of conversations. Made by `loadEngine`. */
export class LocalEngine extends BaseEngine implements Engine {
  readonly model: Model;
  readonly tokenizer: Tokenizer;
  readonly snapshots: Snapshots;
  /** The tokens that live conversations share. */
  readonly poolSize: number;
  /** Whether it has a projector, and so takes images. */
  readonly takesImages: boolean;
  /** @internal */
  readonly blobs: BlobTier | undefined;
  readonly #parts: EngineParts;
  readonly #generation: GenerationParts;
  readonly #builder: PromptBuilder;
  readonly #cache: PrefixCache;
  readonly #scheduler: Scheduler;
  readonly #sampling: GenerationOptions;
  readonly #waitingRoom: WaitingRoom;
  readonly #expiry = new Alarm(() => this.#purge().catch(() => {}));
  #usage = emptyUsage();
  #liveBytes = 0;

  constructor(parts: EngineParts) {
    const { model, context, contextSize, drafter, vision, blobs } = parts;
    const cache = new PrefixCache(context, parts.memory, parts.memoryBytes ?? 0);
    super(contextSize, cache.capacity);
    this.#parts = parts;
    this.model = model;
    this.poolSize = parts.poolSize;
    this.takesImages = vision !== undefined;
    this.tokenizer = new Tokenizer(model);
    this.#builder = new PromptBuilder(parts.template, new TokenText(this.tokenizer), vision?.spansOf.bind(vision));
    this.#cache = cache;
    this.#sampling = samplingDefaults(model.info.metadata);
    this.#waitingRoom = new WaitingRoom(cache.capacity, parts.maxQueue);
    this.#scheduler = new Scheduler(
      context,
      this.#cache,
      drafter && new Speculator(new GrammarDrafter(this.tokenizer, drafter), parts.memory),
      vision,
    );
    const transfer = new Transfer(this.#cache, this.#scheduler.betweenSteps.bind(this.#scheduler), parts.fingerprint);
    const build = this.#build.bind(this);
    this.blobs = blobs && new BlobTier(blobs.store, blobs.fingerprint, transfer);
    this.snapshots = {
      export: async (request) => transfer.export((await build(request)).prompt),
      import: async (request, saved) => transfer.import((await build(request)).prompt, saved),
    };
    enginesWithKv.add(this);
    notePromise(this);
    if (parts.memoryBytes === undefined) shareCommonBudget(cache.ram, this.disposal);
    const { renderer } = this.#builder;
    this.#generation = { samplers: new Samplers(model), renderer, contextSize, build, run: this.#run.bind(this) };
  }

  /** @internal */
  get promisedBytes(): number {
    return this.disposal.aborted ? 0 : this.#parts.poolBytes;
  }

  /**
   * Spares the first turn the wait.
   * @internal
   */
  async probeTemplate(): Promise<void> {
    await this.#builder.renderer.dialect.abilitiesFor({});
  }

  async countTokens(text: string): Promise<number> {
    this.noteRequest();
    return countPlain(this.#builder.renderer, expectString(text, "text"));
  }

  async countImage(image: ImagePart): Promise<number> {
    this.noteRequest();
    const spans = await (this.#parts.vision?.spansOf(image) ?? refuseImages(image));
    return spans.reduce((sum, { cells }) => sum + cells, 0);
  }

  async checkImage(image: ImagePart): Promise<void> {
    await this.#parts.vision?.check(image);
  }

  async measure(request: PromptRequest): Promise<number> {
    const hopeless = await this.#countIfHopeless(request);
    if (hopeless) return hopeless;
    const { prompt, continued } = await this.#build(request);
    return cellsOf(prompt) + (continued ? await this.countTokens(continued) : 0);
  }

  async refuseIfHopeless(request: PromptRequest): Promise<void> {
    const tokens = await this.#countIfHopeless(request);
    if (tokens) throw contextOverflow("The prompt", tokens, this.contextSize);
  }

  generate(request: PromptRequest, options: GenerationOptions, hooks: GenerationHooks): Promise<Generation> {
    return this.#generate(this.#generation, request, options, hooks);
  }

  /**
   * Goes on from a text or its tokens, with no chat template.
   *
   * @example
   * const { text } = await engine.complete("Once upon a time", { maxTokens: 50 });
   */
  complete(prompt: string | Int32Array, options?: CompleteOptions): Reply<undefined, TextCompletion>;
  /** @internal */
  complete(
    prompt: string | Int32Array,
    options: CompleteOptions,
    caller: Watcher & { scope?: string },
  ): Reply<undefined, TextCompletion>;
  complete(prompt: string | Int32Array, options: CompleteOptions = {}, caller = {}): Reply<undefined, TextCompletion> {
    const generate: RawGenerate = (formatted, ...rest) =>
      this.#generate({ ...this.#generation, build: async () => formatted }, ...rest);
    return completeText({ engine: this, generate }, prompt, options, caller);
  }

  async prepare(request: PromptRequest, { signal, background }: PrepareOptions): Promise<void> {
    if (isVoid(request.claim) || (await this.#countIfHopeless(request))) return;
    // The last word's tokens change as it is typed, and this memory cannot take a token back.
    const wholeWords = request.draft?.slice(0, Math.max(0, request.draft.lastIndexOf(" "))).trimEnd();
    const draft = this.#cache.memory.needsCheckpoints ? wholeWords : request.draft;
    const { prompt } = await this.#build(draft === request.draft ? request : { ...request, draft });
    if (cellsOf(prompt) >= this.contextSize || signal.aborted) return;
    const tokens = prompt.tokens.subarray(0, reusableLength(prompt, prompt.tokens.length));
    if (tokens.length > 0) await this.#run(request, new Job({ ...prompt, tokens }, request.owner, background), signal);
  }

  async eraseKv(holders: readonly string[], kept?: PromptRequest): Promise<void> {
    // Keeping the rest warm is optional, as when the template refuses it.
    const prompt = kept && (await this.#buildIfItFits(kept).catch(() => undefined));
    // Shifted cells were computed beside tokens that have since left, and those may be the erased ones.
    await this.#purge(prompt?.mayShift ? { ...prompt, tokens: prompt.tokens.subarray(0, prompt.headLength) } : prompt);
    if (holders.length > 0) await this.blobs?.erase(holders);
    if (kept && prompt && !this.disposal.aborted) this.blobs?.store(kept, prompt);
  }

  /** While the engine is busy, `bytes.live` is as of the previous call. */
  stats(): EngineStats {
    this.closing.signal.throwIfAborted();
    const readLiveBytes = (): void => {
      this.#liveBytes = this.#cache.liveSequences > 0 ? this.#parts.context.usedBytes() : 0;
    };
    if (this.#scheduler.loop) this.#scheduler.betweenSteps(readLiveBytes).catch(() => {});
    else readLiveBytes();
    const { hits, active, waiting } = this.#scheduler.admission;
    return {
      hits: { ...hits },
      usage: { ...this.#usage },
      bytes: { live: this.#liveBytes, memory: this.#cache.ram.bytes },
      ...(this.blobs && { blobs: { ...this.blobs.stats } }),
      liveSequences: this.#cache.liveSequences,
      active: active.filter(({ job }) => !job.ended).length,
      queued: waiting,
    };
  }

  protected work(): { computing: Pending; writing: Pending } {
    return { computing: this.#scheduler.loop, writing: this.blobs?.writing };
  }

  protected async release(): Promise<void> {
    this.#expiry.clear();
    await this.#scheduler.stop(this.closing.signal.reason);
    await this.blobs?.close();
    await settled(() => [this.#scheduler.loop]);
    this.#cache.ram.clear();
    for (const part of [this.#parts.vision, this.#parts.drafter, this.#parts.context, this.model])
      await part?.dispose();
  }

  async #generate(
    parts: GenerationParts,
    request: PromptRequest,
    options: GenerationOptions,
    hooks: GenerationHooks,
  ): Promise<Generation> {
    const turn = this.#waitingRoom.admit(request.owner, options.signal, async (seat) => {
      await this.refuseIfHopeless(request);
      const onEvent: Emit = (event) => {
        seat.hasBegun = true;
        hooks.onEvent?.(event);
      };
      const given = Object.fromEntries(Object.entries(options).filter(([, value]) => value !== undefined));
      const settings = { ...readGenerationOptions({ ...this.#sampling, ...given }), signal: seat.signal };
      return generateLocally(parts, request, settings, { ...hooks, onEvent });
    });
    const generation = await this.track(turn);
    this.#usage = addUsage(this.#usage, generation.usage);
    return generation;
  }

  async #run(request: PromptRequest, job: Job, signal: AbortSignal | undefined): Promise<JobEnd> {
    const { blobs } = this;
    const held = blobs ? this.#cache.heldLength(job.known) : Infinity;
    if (held < job.contents.knownLength && !job.background) {
      const lacksImage = job.contents.media.some(({ end }) => end > held);
      const estimate = this.#scheduler.pacer.estimate(
        (cellsOf(job.known) - cellsOf(job.known, held)) * (lacksImage ? ENCODING_COST : 1),
      );
      await blobs?.load(request, job.known, held, estimate, signal);
    }
    this.closing.signal.throwIfAborted();
    const end = await this.#scheduler.run(job, signal).finally(() => {
      // An erasure leaves a running job its cells, so they go now.
      if (!this.disposal.aborted) this.#expiry.set(request.claim?.expiresAt);
      return isVoid(request.claim) && this.#purge();
    });
    // A draft is not yet part of the conversation, and may never be.
    if (blobs && !request.draft && job.evaluatedTokens > 0) await this.#store(blobs, request, job.known);
    return end;
  }

  async #store(blobs: BlobTier, request: PromptRequest, known: Prompt): Promise<void> {
    if (request.unstoredFrom === undefined) return blobs.store(request, known);
    const before = { ...request, messages: request.messages.slice(0, request.unstoredFrom), draft: "" };
    const built = await this.#builder.build(before).catch(() => undefined);
    if (built) blobs.store(request, built.prompt);
  }

  async #purge(kept?: Prompt): Promise<void> {
    if (this.disposal.aborted) return;
    const expiresAt = await this.#scheduler.purge(kept);
    if (!this.disposal.aborted) this.#expiry.set(expiresAt);
  }

  async #buildIfItFits(request: PromptRequest): Promise<Prompt | undefined> {
    return (await this.#countIfHopeless(request)) ? undefined : (await this.#build(request)).prompt;
  }

  #build(request: PromptRequest): Promise<FormattedPrompt> {
    this.noteRequest();
    return this.#builder.build(request);
  }

  /** The tokens of a prompt so long that it is not worth building; false for any other. */
  async #countIfHopeless(request: PromptRequest): Promise<number | false> {
    this.noteRequest();
    return countIfHopeless(this.#builder.renderer, request, this.contextSize);
  }
}
