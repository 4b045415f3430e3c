import type { ToolChoice, ToolDefinition } from "./calls";
import { invalid } from "./checks";
import type { Claim } from "./claims";
import type { Generation, ReplyEvent } from "./generation";
import type { GenerationOptions } from "./generation-options";
import type { ImagePart } from "./images";
import type { JsonObject } from "./json";
import type { PromptMessage } from "./messages";
import type { SavedKv } from "./saved-kv";
import type { Reasoning } from "./template-options";

/** Whose a conversation is, who may reuse its tokens, and where its blobs are on disk or S3. */
export interface Home {
  readonly owner: string | undefined;
  /** Narrows the owner's scope. With neither, strangers share one, so only whole messages are reused. */
  readonly scope?: string;
  /** Its KV state is not to be trusted, so `scope` alone may reuse it, the head included. */
  readonly isSealed?: boolean;
  /** What erases whatever is derived from it. */
  readonly claim?: Claim;
  /** Without it, no blob is read or written. */
  readonly cacheKey?: string;
  /** Given if the key is a hash of messages, which several chats may share: the key that the last turn had. */
  readonly previousCacheKey?: string;
}

/** Whether it comes from a caller that sends its whole history, and so may share its folder of blobs with others. */
export function isWholeHistory({ previousCacheKey }: Home): boolean {
  return previousCacheKey !== undefined;
}

/** Everything that decides a prompt's tokens, and who may share them. */
export interface PromptRequest extends Home {
  readonly system: string | undefined;
  readonly messages: readonly PromptMessage[];
  /** The start of the next message (the user's, or a tool's result if one is due); the prompt ends with it. */
  readonly draft?: string;
  readonly tools?: readonly ToolDefinition[];
  readonly toolChoice?: ToolChoice;
  /** False allows one call a reply. */
  readonly parallelCalls?: boolean;
  /** A JSON Schema for the reply. */
  readonly schema?: JsonObject;
  readonly reasoning?: Reasoning;
  readonly templateVariables?: JsonObject;
  /** The prompt goes on past any reasoning, to where the reply's text begins. */
  readonly opensText?: true;
  /** From this index on, the messages hold or follow text that must never reach the disk. */
  readonly unstoredFrom?: number;
  /** What a template that prints the date takes for now, in milliseconds since 1970. */
  readonly time: number;
  /** Allows approximate reuse by shifting, among requests that give the same value. */
  readonly shiftGroup?: string;
}

/** What a server wants to know of a request's way, besides its reply. */
export interface Watcher {
  /** The request fits and has its place in the queue, so it can no longer be refused. */
  onAccepted?(promptTokens: number): void;
  /** The cache lacked what an earlier turn would have left. `position` counts the tokens that it had. */
  onMiss?(miss: { position: number; isInHead: boolean }): void;
}

export interface GenerationHooks extends Watcher {
  onEvent?(event: ReplyEvent): void;
  /** Asked when the reply has filled the window: a shorter prompt to go on with, if there is one. */
  shorten?(replyTokens: number): Promise<PromptRequest | undefined>;
  /** Runs only while no other request does. */
  background?: boolean;
  /** Skips reasoning where that leaves the prompt as it is. */
  direct?: boolean;
}

export type PrepareOptions = { signal: AbortSignal; background: boolean };

export interface Snapshots {
  /** What the cache holds of the request's prompt. */
  export(request: PromptRequest): Promise<SavedKv>;
  /** Puts saved KV state in the cache, or says why it cannot be used. */
  import(request: PromptRequest, saved: SavedKv): Promise<string | undefined>;
}

export interface Blobs {
  /** A note is JSON that is kept beside a conversation's segments. Like them, it may be lost. */
  writeNote(home: Home, name: string, note: object): void;
  /** The last of these that exists. */
  readNote<T>(home: Home, names: readonly string[]): Promise<T | undefined>;
}

/** All that a `Conversation` knows of a model. */
export interface Engine extends AsyncDisposable {
  /** The most tokens in one conversation's prompt and reply together. */
  readonly contextSize: number;
  countTokens(text: string): Promise<number>;
  /** The room that an image takes in the window. Throws if the model takes none. */
  countImage?(image: ImagePart): Promise<number>;
  /** Throws if the image's pixels cannot be decoded. */
  checkImage?(image: ImagePart): Promise<void>;
  /** The length of the request's prompt, template included. */
  measure(request: PromptRequest): Promise<number>;
  /** Throws `CONTEXT_OVERFLOW` for a request that is far too long, at a cost that does not grow with it. */
  refuseIfHopeless?(request: PromptRequest): Promise<void>;
  generate(request: PromptRequest, options: GenerationOptions, hooks: GenerationHooks): Promise<Generation>;
  /** Evaluates a prompt ahead of its use. */
  prepare(request: PromptRequest, options: PrepareOptions): Promise<void>;
  /** Runs `task` when there is nothing else to do, unless it is aborted or newer tasks crowd it out. */
  whenIdle(task: () => Promise<void>, signal: AbortSignal): void;
  /** Present on engines that hold KV state. */
  readonly snapshots?: Snapshots;
  /** Present on engines that keep it on disk or S3. */
  readonly blobs?: Blobs;
  /** Drops the KV state of these holders, whose claims are void, from every tier. What `kept` has of it stays. */
  eraseKv?(holders: readonly string[], kept?: PromptRequest): Promise<void>;
  /** Aborted by `dispose`. */
  readonly disposal?: AbortSignal;
  /** Resolves when all requests, and the work done ahead of time, have finished. */
  idle(): Promise<void>;
  dispose(): Promise<void>;
}

export function expectEngine(engine: Engine): Engine {
  if (typeof engine?.generate === "function") return engine;
  throw invalid("an engine (await loadEngine)", "engine", engine);
}
