/** The contract with native/. Every function throws, or rejects with, the class given to `initialize`. */

declare const brand: unique symbol;
type Handle<Name> = { readonly [brand]: Name };
export type ModelHandle = Handle<"model">;
export type TemplateHandle = Handle<"template">;
export type FormatHandle = Handle<"format">;
export type SamplerHandle = Handle<"sampler">;
export type ContextHandle = Handle<"context">;
export type ProjectorHandle = Handle<"projector">;
export type PictureHandle = Handle<"picture">;
export type ChecksummerHandle = Handle<"checksummer">;

export type MemoryKind = "dense" | "sliding" | "hybrid" | "recurrent";
export type KvType = "f16" | "q8_0";

export interface ModelInfo {
  /** The GGUF's scalar metadata, as text. */
  metadata: Record<string, string>;
  description: string;
  parameters: number;
  bytes: number;
  trainedContextSize: number;
  embeddingSize: number;
  memory: MemoryKind;
  slidingWindow: number;
  generatesText: boolean;
}

export interface VocabularyInfo {
  size: number;
  /** Token ids, or -1. */
  bos: number;
  eos: number;
  separator: number;
  addsBos: boolean;
  addsEos: boolean;
  addsSeparator: boolean;
  wordPiece: boolean;
}

export interface ContextInfo {
  size: number;
  batchSize: number;
  sequences: number;
  threads: number;
  /** How many tokens of the last batch a sequence's recurrent layers can take back. */
  rollback: number;
  canShift: boolean;
}

/** What a full KV cache would take in one place: the CPU's memory, or a device's. */
export type PoolNeed = { bytes: number; freeOnDevice?: number };

/** The layers that a saved state has: all, those that cannot rewind, or all but the sliding-window ones. */
export type Layers = "all" | "partial" | "unwindowed";

export interface ModelParameters {
  path: string;
  gpuLayers: number;
  vocabularyOnly: boolean;
  mmap: boolean;
  adapters: { path: string; scale: number }[];
  /** Puts only as many layers on the GPU as leave room for this context. */
  fitFor: ContextParameters | undefined;
}

export interface ContextParameters extends Omit<ContextInfo, "canShift"> {
  maxOutputs: number;
  kvType: KvType;
  embeddings: boolean;
  ranks: boolean;
  /** Computes on the pool that all such contexts in the process share. */
  sharesThreads: boolean;
}

export interface SamplerParameters {
  temperature: number;
  topK: number;
  topP: number;
  minP: number;
  seed: number;
  penaltyWindow: number;
  repeatPenalty: number;
  frequencyPenalty: number;
  presencePenalty: number;
  dryMultiplier: number;
  dryBase: number;
  dryAllowedLength: number;
  dryBreakers: string[];
  xtcProbability: number;
  xtcThreshold: number;
  logitBias: [token: number, bias: number][];
  /** In XGrammar's dialect. With a format, it is that format's. */
  grammar: string;
  format?: FormatHandle;
  /** Has the triggers of calls, for a template without its own. */
  genericCalls?: FormatHandle;
  /** Apart from any reasoning, the reply must begin with this. */
  opening: string;
  /** -1 for no limit. */
  reasoningBudget: number;
}

/** What a template says about the reply to its prompt. */
export interface ReplyFormat {
  handle: FormatHandle;
  /** The end of the prompt that opens the reply. */
  replyHeader: string;
  /** It may hold tool calls, or must fit a schema. */
  structured: boolean;
  /** GBNF with placeholders for its schemas; empty if the reply is free. */
  grammar: string;
  reasons: boolean;
  /** The tag that closes reasoning; empty if there is none. */
  thinkingEnd: string;
  /** The spellings of the control tokens that the parser must see. */
  preserved: string[];
  stops: string[];
}

export interface Device {
  /** "CPU", "CUDA", "MTL", "Vulkan" and so on. */
  backend: string;
  description: string;
  isGpu: boolean;
  freeBytes: number;
  totalBytes: number;
}

export interface NativeRun {
  sequence: number;
  tokens: Int32Array;
  position: number | undefined;
  outputs: number;
  guessed: number;
  sampler: SamplerHandle | undefined;
}

/** A stretch of an image in a prompt: the model's own tokens, or without any, a tile. */
export interface ImageChunk {
  tokens: Int32Array;
  cells: number;
  positions: number;
  /** The length of a tile's embeddings. */
  floats: number;
}

type Size = { width: number; height: number };
type TilePlace = { size: Size; chunk: number; sequence: number; position: number };

/** The bits that `tokenizerClassify` sets. */
export enum TokenFlag {
  control = 1,
  userDefined = 2,
  endsGeneration = 4,
}

export interface Addon {
  initialize(errorClass: new (code: never, message: string) => Error, backendFolders: string[]): void;
  close(): void;
  /** What the back ends logged as they started. */
  startupErrors(): string;
  physicalCores(): number;
  cpuFeatures(): string[];
  devices(): Device[];
  formatTime(format: string, milliseconds: number): string;

  modelCreate(logging: boolean): ModelHandle;
  modelLoad(model: ModelHandle, parameters: ModelParameters): Promise<unknown>;
  modelProgress(model: ModelHandle): number;
  modelCancel(model: ModelHandle): void;
  modelTakeLog(model: ModelHandle): string;
  modelDescribe(model: ModelHandle): ModelInfo;
  /** One on each line. */
  modelTensorNames(model: ModelHandle, path: string): Promise<string>;
  modelRelease(model: ModelHandle): void;

  tokenizerDescribe(model: ModelHandle): VocabularyInfo;
  tokenizerClassify(model: ModelHandle, out: Uint8Array): void;
  /** These three return the length written, or the length needed, negated. */
  tokenizerEncode(model: ModelHandle, text: string, parseSpecial: boolean, out: Int32Array): number;
  tokenizerEncodeAsync(model: ModelHandle, text: string, parseSpecial: boolean, out: Int32Array): Promise<number>;
  tokenizerPieces(model: ModelHandle, tokens: Int32Array, showControl: boolean, out: Uint8Array): number;

  templateBuiltInNames(): string[];
  templateCreate(model: ModelHandle, source: string, isJinja: boolean): Promise<TemplateHandle>;
  /** The strings that these take and return are JSON, but for the reply's text. */
  templateCapabilities(template: TemplateHandle): string;
  templateRender(template: TemplateHandle, input: string, isLong: boolean): Promise<ReplyFormat & { prompt: string }>;
  parseReply(format: FormatHandle, text: string, isPartial: boolean): string;

  samplerCreate(model: ModelHandle, parameters: SamplerParameters): SamplerHandle;
  samplerCreateAsync(model: ModelHandle, parameters: SamplerParameters): Promise<SamplerHandle>;
  samplerAccept(model: ModelHandle, sampler: SamplerHandle, tokens: Int32Array, inReply: boolean): void;
  samplerForcedAfter(sampler: SamplerHandle, text: string): string | undefined;
  draftFromHistory(tokens: Int32Array, matchLength: number, out: Int32Array): number;
  samplerAlign(sampler: SamplerHandle, other: SamplerHandle): void;
  samplerLead(sampler: SamplerHandle): number;
  samplerRelease(sampler: SamplerHandle): void;

  contextCreate(model: ModelHandle, parameters: ContextParameters, threadsOf?: ContextHandle): Promise<ContextHandle>;
  contextDescribe(context: ContextHandle): ContextInfo;
  contextUsedBytes(context: ContextHandle): number;
  contextInterrupt(context: ContextHandle): void;
  contextDispose(context: ContextHandle): Promise<unknown>;

  poolMeasure(model: ModelHandle, parameters: ContextParameters): PoolNeed[];
  poolExpect(context: ContextHandle, cells: number): void;
  poolTrim(context: ContextHandle): Promise<unknown>;

  checksummerCreate(): ChecksummerHandle;
  checksum(checksummer: ChecksummerHandle, bytes: Uint8Array): Promise<number>;

  decode(context: ContextHandle, runs: NativeRun[], out: Int32Array): Promise<0 | 1 | 2>;
  logits(context: ContextHandle, row: number, out: Float32Array): void;
  embed(context: ContextHandle, texts: readonly Int32Array[], out: Float32Array): Promise<unknown>;

  projectorCreate(context: ContextHandle, path: string, onGpu: boolean, maxCells: number): Promise<ProjectorHandle>;
  projectorLayOut(projector: ProjectorHandle, size: Size): ImageChunk[];
  projectorEvaluate(
    context: ContextHandle,
    projector: ProjectorHandle,
    place: TilePlace,
    embeddings: Float32Array,
  ): Promise<0 | 1 | 2>;
  projectorDispose(projector: ProjectorHandle): Promise<unknown>;
  pictureOpen(
    projector: ProjectorHandle,
    file: Uint8Array,
    shape: Size & { orientation: number },
  ): Promise<PictureHandle>;
  pictureEncode(projector: ProjectorHandle, picture: PictureHandle, chunk: number, out: Float32Array): Promise<unknown>;
  pictureClose(picture: PictureHandle): void;

  sequenceFirst(context: ContextHandle, sequence: number): number;
  sequenceLast(context: ContextHandle, sequence: number): number;
  sequenceRemove(context: ContextHandle, sequence: number, from: number, to?: number): boolean;
  sequenceCopy(context: ContextHandle, source: number, destination: number, from: number, to?: number): void;
  sequenceShift(context: ContextHandle, sequence: number, delta: number, from: number, to?: number): void;
  sequenceStateSize(context: ContextHandle, sequence: number, layers: Layers): number;
  sequenceSave(context: ContextHandle, sequence: number, layers: Layers, out: Uint8Array): Promise<unknown>;
  sequenceRestore(context: ContextHandle, sequence: number, layers: Layers, state: Uint8Array): Promise<unknown>;
}
