import type { Emit } from "../../core/generation";
import { type MessageInput, splitContinued } from "../../core/messages";
import type { ReplyResult } from "../../core/reply";
import type { ReplyOptions } from "../reply-options";
import { compileSchema, type Schema } from "../tools/schema";
import { type Tool, tool } from "../tools/tool";

const NAME = "final_answer";

type Asked = ReplyOptions<Schema | undefined> & { tools?: readonly Tool[]; messages: readonly MessageInput[] };
type Result = ReplyResult<unknown>;

/** A schema leaves no room for calls, so where a request has both, the answer is offered as one more tool. */
export function withAnswerTool<Request extends Asked>(request: Request): Request {
  const { schema, tools = [], toolChoice = "auto" } = request;
  if (schema === undefined || tools.length === 0 || toolChoice === "none") return request;
  if (toolChoice !== "auto") return { ...request, schema: undefined };
  if (splitContinued(request.messages).text) return { ...request, toolChoice: "none" };
  const answer = tool({ name: NAME, description: "Gives the final answer.", parameters: wrapped(schema) ?? schema });
  return { ...request, schema: undefined, tools: [...tools, answer], toolChoice: "required" };
}

/** A call's arguments are always an object, so any other value goes inside one. The `$id` keeps its `$ref`s its own. */
function wrapped(schema: Schema): Schema | undefined {
  const { json } = compileSchema(schema, "schema");
  if (json.type === "object") return undefined;
  const properties = { value: { $id: "answer", ...json } };
  return { type: "object", properties, required: ["value"], additionalProperties: false };
}

/** Hands a call of that tool back as text, and emits the events that had to wait for the whole reply. */
export function unwrapAnswer(result: Result, schema: Schema, emit: Emit): Result {
  const toolCalls = result.toolCalls.filter(({ name }) => name !== NAME);
  const written = toolCalls.length > 0 ? "" : (result.toolCalls[0]?.arguments ?? "");
  // Cut out as text, since parsing would round long integers.
  const text = wrapped(schema) ? written.slice(written.indexOf(":") + 1, written.lastIndexOf("}")).trim() : written;
  for (const call of toolCalls) emit({ type: "toolCall", call });
  if (text) emit({ type: "text", text });
  const { tokenIds } = result.message;
  const message = { ...result.message, content: text, toolCalls: toolCalls[0] && toolCalls, tokenIds };
  return { ...result, text, toolCalls, message, stopReason: text ? "end" : result.stopReason };
}
