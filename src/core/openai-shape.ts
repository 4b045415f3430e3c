// The shape that chat templates, remote endpoints and exported files all take.

import type { ToolCall, ToolDefinition } from "./calls";
import { expectArray, expectObject, expectString } from "./checks";
import { readImage } from "./images";
import type { JsonObject } from "./json";
import type { PromptMessage } from "./messages";
import { readStoredMessage } from "./messages";

export type OpenAICall = { id: string; type: "function"; function: { name: string; arguments: string } };

export type OpenAIPart = { type: "text"; text: string } | { type: "image_url"; image_url: { url: string } };

export type OpenAIMessage = {
  role: string;
  /** A list only if it has images. */
  content: string | OpenAIPart[];
  reasoning_content?: string;
  tool_calls?: OpenAICall[];
  tool_call_id?: string;
};

export function toOpenAICall({ id, name, arguments: text }: ToolCall): OpenAICall {
  return { id, type: "function", function: { name, arguments: text } };
}

export function toOpenAIMessage({
  role,
  content,
  parts,
  reasoning,
  toolCalls,
  toolCallId,
}: PromptMessage): OpenAIMessage {
  return {
    role,
    content:
      parts?.map(
        (part): OpenAIPart =>
          part.type === "text" ? part : { type: "image_url", image_url: { url: readImage(part, "An image").data } },
      ) ?? content,
    ...(reasoning && { reasoning_content: reasoning }),
    ...(toolCalls && { tool_calls: toolCalls.map(toOpenAICall) }),
    ...(toolCallId !== undefined && { tool_call_id: toolCallId }),
  };
}

/** A conversation's system prompt and current branch as a plain OpenAI-style array. */
export function toOpenAIMessages(chat: { system?: string; messages: readonly PromptMessage[] }): OpenAIMessage[] {
  const { system, messages } = expectObject(chat, "the conversation");
  const shaped = expectArray(messages, "the conversation's messages").map((message, index) =>
    toOpenAIMessage(readStoredMessage(message, `message ${index + 1}`)),
  );
  return system === undefined ? shaped : [{ role: "system", content: expectString(system, "system") }, ...shaped];
}

export function toOpenAITool({ name, description, parameters }: ToolDefinition): JsonObject {
  return { type: "function", function: { name, description, parameters } };
}
