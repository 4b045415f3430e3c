import type { SavedState } from "../cache/saved-state";
import type { JsonObject } from "../json";
import type { SamplingOptions } from "../native/sampling-options";

export type Role = "system" | "user" | "assistant" | "tool";

export type ToolCall = {
  readonly id: string;
  readonly name: string;
  /** JSON text, byte for byte as it was written, so that it renders the same after any reload. */
  readonly arguments: string;
};

export interface ToolDefinition {
  readonly name: string;
  readonly description: string;
  /** A JSON Schema. */
  readonly parameters: JsonObject;
}

export type ToolChoice = "auto" | "required" | "none" | { name: string };

export interface PromptMessage {
  readonly role: Role;
  readonly content: string;
  readonly reasoning?: string;
  readonly toolCalls?: readonly ToolCall[];
  /** For a tool's result: the call that it answers. */
  readonly toolCallId?: string;
  /** The tokens that the model generated for this reply. They are used only where they spell its text. */
  readonly tokenIds?: readonly number[];
}

/** Everything that decides a prompt's tokens, and who may share them. */
export interface PromptRequest {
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
  /** False switches a thinking model's reasoning off. */
  readonly reasoning?: boolean;
  /** Names the conversation's segments on disk. Without it, nothing is written there. */
  readonly cacheKey?: string;
  readonly owner: string | undefined;
  /** What a template that prints the date takes for now, in milliseconds since 1970. */
  readonly time: number;
  /** Allows approximate reuse by shifting, among requests that give the same value. */
  readonly shiftGroup?: string;
}

export interface GenerationOptions extends SamplingOptions {
  maxTokens?: number;
  /** The reply ends before the first of these. */
  stop?: string | readonly string[];
  /** The reply begins with this text, and the model goes on from it. */
  prefix?: string;
  /** The most tokens of reasoning, after which the model is made to answer. */
  reasoningBudget?: number;
  /** Reports each token's log-probability, and that of this many likeliest alternatives (0 to 20). */
  logprobs?: number;
  signal?: AbortSignal;
}

export interface TokenLogprob {
  text: string;
  logprob: number;
  top: { text: string; logprob: number }[];
}

export type ReplyEvent =
  | { type: "text"; text: string }
  | { type: "reasoning"; text: string }
  | { type: "toolCall"; call: ToolCall }
  | { type: "toolResult"; call: ToolCall; content: string; isError: boolean };

export interface GenerationHooks {
  onEvent?(event: ReplyEvent): void;
  /** Asked when the reply has filled the window: a shorter prompt to go on with, if there is one. */
  shorten?(replyTokens: number): Promise<PromptRequest | undefined>;
  /** Runs only while no other request does. */
  background?: boolean;
  /** Skips reasoning where that leaves the prompt as it is. */
  direct?: boolean;
}

export type StopReason = "end" | "stopString" | "maxTokens" | "contextFull" | "aborted" | "toolCalls" | "maxSteps";

/** Counted, never estimated. */
export interface Usage {
  promptTokens: number;
  cachedTokens: number;
  evaluatedTokens: number;
  generatedTokens: number;
}

export interface Generation {
  text: string;
  reasoning?: string;
  toolCalls?: readonly ToolCall[];
  logprobs?: TokenLogprob[];
  stopReason: StopReason;
  usage: Usage;
  tokenIds?: readonly number[];
  /** `performance.now()` at the first and last token; absent when there was none. */
  firstTokenAt?: number;
  lastTokenAt?: number;
}

export interface PrepareOptions {
  signal: AbortSignal;
  background: boolean;
}

export interface StateKeeper {
  /** What the cache holds of the request's prompt. */
  export(request: PromptRequest): Promise<SavedState>;
  /** Puts saved state in the cache, or says why it cannot be used. */
  import(request: PromptRequest, state: SavedState): Promise<string | undefined>;
  /** Deletes what was written for a conversation. */
  forget(conversation: Pick<PromptRequest, "owner" | "cacheKey">): Promise<void>;
}

/** All that a `Conversation` knows of a model. */
export interface Engine extends AsyncDisposable {
  /** The most tokens in one conversation's prompt and reply together. */
  readonly contextSize: number;
  countTokens(text: string): Promise<number>;
  /** The length of the request's prompt, template included. */
  measure(request: PromptRequest): Promise<number>;
  generate(request: PromptRequest, options: GenerationOptions, hooks: GenerationHooks): Promise<Generation>;
  /** Evaluates a prompt ahead of its use. */
  prepare(request: PromptRequest, options: PrepareOptions): Promise<void>;
  /** Runs `task` when there is nothing else to do, unless it is aborted or newer tasks crowd it out. */
  whenIdle(task: () => Promise<void>, signal: AbortSignal): void;
  /** Present on engines that hold KV state. */
  readonly state?: StateKeeper;
  /** Resolves when all requests, and the work done ahead of time, have finished. */
  idle(): Promise<void>;
  dispose(): Promise<void>;
}

export function emptyUsage(): Usage {
  return { promptTokens: 0, cachedTokens: 0, evaluatedTokens: 0, generatedTokens: 0 };
}

export function addUsage(total: Usage, more: Usage): void {
  for (const name of Object.keys(total) as (keyof Usage)[]) total[name] += more[name];
}
