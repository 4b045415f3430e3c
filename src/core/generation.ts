import type { ToolCall } from "./calls";

export interface TokenLogprob {
  text: string;
  logprob: number;
  top: { text: string; logprob: number }[];
}

/** More of a call's `arguments`, as the model writes them. The call is whole, and may run, only at its `toolCall` event. */
export type CallDelta = ToolCall;

export type ReplyEvent =
  /** With the option `logprobs`, these two have those of the tokens since the last such event. */
  | { type: "text"; text: string; logprobs?: TokenLogprob[] }
  | { type: "reasoning"; text: string; logprobs?: TokenLogprob[] }
  | { type: "toolCallDelta"; call: CallDelta }
  | { type: "toolCall"; call: ToolCall }
  | { type: "toolResult"; call: ToolCall; content: string; isError: boolean };

export type Emit = (event: ReplyEvent) => void;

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
  stopString?: string;
  usage: Usage;
  tokenIds?: readonly number[];
  /** `performance.now()` at the first and last token; absent when there was none. */
  firstTokenAt?: number;
  lastTokenAt?: number;
}

export function emptyUsage(): Usage {
  return { promptTokens: 0, cachedTokens: 0, evaluatedTokens: 0, generatedTokens: 0 };
}

export function addUsage(total: Usage, more: Usage): Usage {
  const names = Object.keys(total) as (keyof Usage)[];
  return { ...total, ...Object.fromEntries(names.map((name) => [name, total[name] + more[name]])) };
}
