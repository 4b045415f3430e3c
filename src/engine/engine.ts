import type { SamplingOptions } from "../native/sampling-options";

export type Role = "system" | "user" | "assistant";

export interface PromptMessage {
  readonly role: Role;
  readonly content: string;
  /** The tokens that the model generated for this reply. They are used only where they spell its text. */
  readonly tokenIds?: readonly number[];
}

/** Everything that decides a prompt's tokens, and who may share them. */
export interface PromptRequest {
  readonly system: string | undefined;
  readonly messages: readonly PromptMessage[];
  /** The start of a further user message; the prompt ends with it. */
  readonly draft?: string;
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
  signal?: AbortSignal;
}

export type ReplyEvent = { type: "text"; text: string };

export interface GenerationHooks {
  onEvent?(event: ReplyEvent): void;
  /** Asked when the reply has filled the window: a shorter prompt to go on with, if there is one. */
  shorten?(replyTokens: number): Promise<PromptRequest | undefined>;
  /** Runs only while no other request does. */
  background?: boolean;
}

export type StopReason = "end" | "stopString" | "maxTokens" | "contextFull" | "aborted";

/** Counted, never estimated. */
export interface Usage {
  promptTokens: number;
  cachedTokens: number;
  evaluatedTokens: number;
  generatedTokens: number;
}

export interface Generation {
  text: string;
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
  /** Resolves when all requests, and the work done ahead of time, have finished. */
  idle(): Promise<void>;
  dispose(): Promise<void>;
}
