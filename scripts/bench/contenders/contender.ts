import type { JsonObject } from "kvchat";
import type OpenAI from "openai";

export interface Setup {
  model: string;
  contextSize: number;
  /** Conversations live at once; undefined for each contender's default. */
  parallel: number | undefined;
  /** Leaves the window and the pool to each contender. `contextSize` then only limits the history. */
  hasDefaultSize?: boolean;
  threads: number;
  /** For what must outlive the process. */
  folder: string | undefined;
  /** A Jinja file to use instead of the model's template. */
  template: string | undefined;
}

export interface Request {
  maxTokens: number;
  temperature: number;
  schema?: JsonObject;
  /** Stands before the question, and is taken out of the history afterwards. */
  context?: string;
}

export interface Turn {
  firstMs: number;
  generated: number;
  tokensPerSecond: number;
  promptTokens: number;
}

export interface Chat {
  send(text: string, request: Request): Promise<Turn>;
  prefill?(draft: string): Promise<unknown>;
  /** Makes the conversation durable, and returns the bytes written for that. */
  persist?(): Promise<number>;
  /** Adds a tool call and its result, or replaces the last result, and returns the time to the next token. */
  step?(id: string, result: string, replaces?: boolean): Promise<number>;
}

export interface Contender {
  open(system: string, tools?: readonly BenchTool[]): Promise<Chat>;
  resume?(system: string): Promise<Chat>;
  /** The user's pause between turns. */
  pause?(): Promise<void>;
  /** For scenarios that speak HTTP themselves. */
  server?: { client(): OpenAI; restart(savesSlots: boolean): Promise<void> };
  /** Of a server, if there is one. */
  otherCpuMs?(): number;
  stop(): Promise<unknown>;
}

export type BenchTool = { name: string; description: string; parameters: JsonObject };

export const LOOKUP: BenchTool = {
  name: "lookup",
  description: "Looks up a record",
  parameters: { type: "object", properties: { id: { type: "string" } } },
};

/** Times a stream from outside, the same way for every contender. */
export class Stopwatch {
  readonly #startedAt = performance.now();
  #firstAt: number | undefined;
  #lastAt = 0;

  tick(text: unknown): void {
    if (!text) return;
    this.#lastAt = performance.now();
    this.#firstAt ??= this.#lastAt;
  }

  turn(generated: number, promptTokens: number): Turn {
    const firstAt = this.#firstAt ?? performance.now();
    return {
      firstMs: firstAt - this.#startedAt,
      generated,
      promptTokens,
      tokensPerSecond: (1000 * (generated - 1)) / (this.#lastAt - firstAt),
    };
  }
}
