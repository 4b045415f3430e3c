// How tools are shown to a model whose template has none, or has calls that llama.cpp cannot read back.
import type { JsonObject } from "../core/json";
import type { PromptMessage } from "../core/messages";
import type { Step } from "./adapt";

export const GENERIC_OPENING = '<tool_call>[{"name": "';

/** No prompt is made from this. llama.cpp derives the generic format's grammar and parser from it. */
export const GENERIC_TEMPLATE = `
{%- if tools %}Tools: {{ tools | tojson }}{% endif %}
{%- for message in messages %}<|{{ message.role }}|>{{ message.content or '' }}
  {%- if message.tool_calls %}<tool_call>[
    {%- for call in message.tool_calls %}{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
      {%- if not loop.last %}, {% endif %}
    {%- endfor %}]</tool_call>
  {%- endif %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>{% endif %}`;

/** Without it, small models answer a result with another call. */
const AFTER_RESULTS =
  "This is the result. Do not repeat the call. Tell me in plain words what it says, unless you need another function first.";

/** It follows the system prompt. */
export function genericInstructions(tools: readonly JsonObject[]): string {
  return `You can call functions. These are the ones that you have:
<tools>${JSON.stringify(tools)}</tools>

When a request needs one, reply with nothing but the call, in exactly this format:
<tool_call>[{"name": "function_name", "arguments": {"argument_name": "value"}}]</tool_call>
Its result then comes back to you, and you answer the request from it in plain words.`;
}

/** These tags are ordinary text to the model, so nobody else's text may spell one. */
export function withoutGenericTags(text: string): string {
  return text.replace(/<(?=[\s/]{0,8}tool(s|_call|_response)(\s*>|\s+\w+=))/gi, "&lt;");
}

export function inGenericFormat({ message, results }: Step): PromptMessage[] {
  const { role, content, reasoning, toolCalls } = message;
  if (!toolCalls) return [message];
  const calls = toolCalls.map(({ name, arguments: text }) => `{"name": "${name}", "arguments": ${text}}`);
  const responses = results.map((result) => `<tool_response>\n${result.content}\n</tool_response>`);
  return [
    { role, reasoning, content: `${content}<tool_call>[${calls.join(", ")}]</tool_call>` },
    { role: "user", content: [...responses, AFTER_RESULTS].join("\n") },
  ];
}
