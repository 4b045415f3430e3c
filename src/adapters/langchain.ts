// This file is built twice, as CommonJS and as a module, so that it extends the same copy of LangChain's
// classes as the application. Hence the ".js" in its imports.

import { randomUUID } from "node:crypto";
import type { CallbackManagerForLLMRun } from "@langchain/core/callbacks/manager";
import { BaseListChatMessageHistory } from "@langchain/core/chat_history";
import type { BaseLanguageModelInput, StructuredOutputMethodOptions } from "@langchain/core/language_models/base";
import {
  BaseChatModel,
  type BaseChatModelCallOptions,
  type BaseChatModelParams,
  type BindToolsInput,
} from "@langchain/core/language_models/chat_models";
import {
  AIMessage,
  AIMessageChunk,
  type BaseMessage,
  HumanMessage,
  SystemMessage,
  ToolMessage,
} from "@langchain/core/messages";
import { ChatGenerationChunk, type ChatResult } from "@langchain/core/outputs";
import { type Runnable, type RunnableConfig, RunnableLambda } from "@langchain/core/runnables";
import { convertToOpenAITool } from "@langchain/core/utils/function_calling";
import { toJsonSchema } from "@langchain/core/utils/json_schema";
import { Conversation } from "../conversation/conversation.js";
import type { StoreLocation } from "../conversation/journal.js";
import type { ToolChoice } from "../core/calls.js";
import { parseArguments } from "../core/calls.js";
import { claimFor, holderOf } from "../core/claims.js";
import { type Engine, expectEngine } from "../core/engine.js";
import { hasCode } from "../core/errors.js";
import type { JsonObject } from "../core/json.js";
import type { Message, MessageInput } from "../core/messages.js";
import { toOpenAIMessage } from "../core/openai-shape.js";
import { finishReasonOf, fromOpenAIToolChoice, fromOpenAITools, readOpenAIMessages } from "../protocols/messages.js";
import { replyOptions } from "../turn/reply-options.js";
import { compileSchema, parseValue, type Schema } from "../turn/tools/schema.js";
import { type Completion, type CompletionSettings, complete } from "../turn/whole-history/complete.js";

export type { Settings } from "./langchain-encoders.js";
export { KvchatEmbeddings, KvchatRerank } from "./langchain-encoders.js";

/** `owner`, `window`, `temperature`, `maxTokens` and the other settings are defaults for every call. */
export interface ChatKvchatFields extends BaseChatModelParams, CompletionSettings {
  engine: Engine;
  /** The same settings, as one object. */
  settings?: CompletionSettings;
}

export interface ChatKvchatCallOptions extends BaseChatModelCallOptions {
  tools?: BindToolsInput[];
  /** These two stand apart because a call's `settings` replace all that were bound before. */
  owner?: string;
  schema?: JsonObject;
  settings?: Omit<CompletionSettings, "owner">;
  /** A schema as OpenAI takes it, which is how an agent's `providerStrategy` sends one. */
  response_format?: { type: string; json_schema?: { schema?: JsonObject } };
}

// biome-ignore lint/suspicious/noExplicitAny: LangChain's own signature.
export type Fields = Record<string, any>;
export type Call = ChatKvchat["ParsedCallOptions"];
export type Structured<Output> = Runnable<BaseLanguageModelInput, Output>;

/** Each lost race is another writer's success, so only a broken store uses them all. */
const MAX_ATTEMPTS = 100;
/** A symbol, so that it stays out of the keys of LangChain's cache of replies. */
const SESSION = Symbol("session");
const SETTINGS = new Set([...Object.keys(replyOptions), "owner", "window", "parallelCalls"]);
const identities = new WeakMap<object, string>();
const ROLES: Record<string, string> = { human: "user", ai: "assistant" };

/**
 * An engine as a LangChain chat model.
 *
 * @example
 * const { content } = await new ChatKvchat({ engine }).invoke("Hello");
 */
export class ChatKvchat extends BaseChatModel<ChatKvchatCallOptions> {
  readonly #engine: Engine;
  readonly #settings: CompletionSettings;

  constructor({ engine, settings, ...fields }: ChatKvchatFields) {
    const part = (isOurs: boolean): object =>
      Object.fromEntries(Object.entries(fields).filter(([name]) => SETTINGS.has(name) === isOurs));
    super(part(false));
    this.#engine = expectEngine(engine);
    this.#settings = { ...part(true), ...settings };
  }

  /** LangChain's cache of replies is keyed by these. */
  override _identifyingParams(): Fields {
    const { window, ...settings } = this.#settings;
    return { engine: identityOf(this.#engine), window: window && identityOf(window), settings };
  }

  _llmType(): string {
    return "kvchat";
  }

  /** LangChain keeps `configurable` from the model, and agents have no other way to pass an owner. */
  protected override _separateRunnableConfigFromCallOptionsCompat(
    options?: Partial<ChatKvchatCallOptions>,
  ): [RunnableConfig, this["ParsedCallOptions"]] {
    const [config, call] = super._separateRunnableConfigFromCallOptionsCompat(options);
    const { owner, sessionId, thread_id } = config.configurable ?? {};
    const session = { [SESSION]: sessionId ?? thread_id };
    return [config, { ...call, ...(call.owner === undefined && owner !== undefined && { owner }), ...session }];
  }

  override bindTools(
    tools: BindToolsInput[],
    options?: Partial<ChatKvchatCallOptions>,
  ): Runnable<BaseLanguageModelInput, AIMessageChunk, ChatKvchatCallOptions> {
    return this.withConfig({ tools, ...options });
  }

  /** Constrains the reply by grammar, so it works on models that know nothing of tools. */
  override withStructuredOutput<Output extends Fields = Fields>(
    schema: StandardOf<Output> | Fields,
    config?: StructuredOutputMethodOptions<false>,
  ): Structured<Output>;
  override withStructuredOutput<Output extends Fields = Fields>(
    schema: StandardOf<Output> | Fields,
    config: StructuredOutputMethodOptions<true>,
  ): Structured<{ raw: BaseMessage; parsed: Output }>;
  override withStructuredOutput(schema: Fields, config?: StructuredOutputMethodOptions<boolean>): Structured<unknown> {
    const standard = schema["~standard"];
    const jsonSchema = { input: () => toJsonSchema(schema) };
    const given = standard ? { "~standard": { ...standard, jsonSchema } } : schema;
    const compiled = compileSchema(given as Schema, "schema");
    const parse = async (raw: BaseMessage): Promise<unknown> =>
      config?.includeRaw
        ? { raw, parsed: await parseValue(compiled, raw.text).catch(() => null) }
        : parseValue(compiled, raw.text);
    return this.withConfig({ schema: compiled.json }).pipe(RunnableLambda.from(parse));
  }

  async _generate(messages: BaseMessage[], options: Call, runManager?: CallbackManagerForLLMRun): Promise<ChatResult> {
    let whole: ChatGenerationChunk | undefined;
    for await (const chunk of this._streamResponseChunks(messages, options, runManager))
      whole = whole?.concat(chunk) ?? chunk;
    return { generations: [whole!] };
  }

  override async *_streamResponseChunks(
    messages: BaseMessage[],
    options: this["ParsedCallOptions"],
    runManager?: CallbackManagerForLLMRun,
  ): AsyncGenerator<ChatGenerationChunk> {
    const owner = options.owner === undefined ? this.#settings.owner : options.owner;
    const session = (options as { [SESSION]?: unknown })[SESSION];
    const reply = complete(this.#engine, {
      ...this.#settings,
      ...options.settings,
      ...(owner !== undefined && { owner }),
      // Clearing the history of this name then erases what the call leaves in the caches.
      claim: typeof session === "string" ? claimFor(owner, [holderOf(owner, session)]) : undefined,
      schema: options.schema ?? schemaOf(options.response_format),
      ...(options.stop && { stop: options.stop }),
      messages: toInputs(messages),
      tools: fromOpenAITools(options.tools?.map((each) => convertToOpenAITool(each))),
      toolChoice: toolChoiceOf(options.tool_choice),
      signal: options.signal,
    });
    reply.catch(markOverflow);
    let index = 0;
    for await (const event of reply.events()) {
      // LangChain would mend the JSON of a call that was cut off, and run it. So calls come whole.
      if (event.type === "toolCallDelta") continue;
      // The text is block 0.
      if (event.type === "text") index ||= 1;
      const text = event.type === "text" ? event.text : "";
      const call = event.type === "toolCall" ? event.call : undefined;
      const message = new AIMessageChunk({
        content: text,
        additional_kwargs: event.type === "reasoning" ? { reasoning_content: event.text } : {},
        tool_call_chunks: call
          ? [{ type: "tool_call_chunk", id: call.id, name: call.name, args: call.arguments, index: index++ }]
          : [],
      });
      const chunk = new ChatGenerationChunk({ text, message });
      yield chunk;
      await runManager?.handleLLMNewToken(text, undefined, undefined, undefined, undefined, { chunk });
    }
    options.signal?.throwIfAborted();
    yield closingChunk(await reply);
  }
}

export interface StandardOf<Output> {
  readonly "~standard": { readonly types?: { readonly output: Output } | undefined };
}

/** A LangChain message history over any kvchat store. `Conversation.open` can open the same conversation. */
export class KvchatMessageHistory extends BaseListChatMessageHistory {
  lc_namespace: string[] = ["kvchat", "history"];
  readonly #engine: Engine;
  readonly #location: StoreLocation;
  /** Kept so that a write need not read the history first. */
  #chat: Conversation | undefined;

  constructor({ engine, ...location }: StoreLocation & { engine: Engine }) {
    super();
    this.#engine = expectEngine(engine);
    this.#location = location;
  }

  async getMessages(): Promise<BaseMessage[]> {
    this.#chat = await this.#open();
    return this.#chat?.messages.map(fromMessage) ?? [];
  }

  addMessage(message: BaseMessage): Promise<void> {
    return this.addMessages([message]);
  }

  override async addMessages(messages: BaseMessage[]): Promise<void> {
    for (let attempt = 1; ; attempt++) {
      try {
        this.#chat ??= (await this.#open()) ?? (await Conversation.create(this.#engine, this.#location));
        return void (await this.#chat.append(toInputs(messages)));
      } catch (error) {
        this.#chat = undefined;
        // Another writer added to it or deleted it first; ours go after that.
        const isRace = hasCode(error, "CONFLICT") || hasCode(error, "NOT_FOUND");
        if (!isRace || attempt === MAX_ATTEMPTS) throw error;
      }
    }
  }

  override async clear(): Promise<void> {
    await Conversation.delete(this.#engine, this.#location);
  }

  #open(): Promise<Conversation | undefined> {
    return Conversation.open(this.#engine, this.#location).catch((error) => {
      if (hasCode(error, "NOT_FOUND")) return undefined;
      throw error;
    });
  }
}

function identityOf(object: object): string {
  const identity = identities.get(object) ?? randomUUID();
  identities.set(object, identity);
  return identity;
}

function schemaOf(format: ChatKvchatCallOptions["response_format"]): JsonObject | undefined {
  return format && format.type !== "text" ? (format.json_schema?.schema ?? { type: "object" }) : undefined;
}

function toInputs(messages: BaseMessage[]): MessageInput[] {
  const shaped = messages.map((message) => {
    const { tool_calls: calls, tool_call_id, role } = message as Partial<AIMessage> & Fields;
    const { content } = message;
    return {
      role: role ?? ROLES[message.type] ?? message.type,
      content:
        typeof content === "string"
          ? content
          : content.filter(({ type }) => type !== "reasoning" && type !== "tool_call"),
      reasoning: message.additional_kwargs?.reasoning_content,
      tool_calls: calls?.map(({ id, name, args }) => ({ id, function: { name, arguments: args } })),
      tool_call_id,
    };
  });
  return readOpenAIMessages(shaped);
}

function fromMessage(message: Message): BaseMessage {
  const { role, reasoning, toolCalls = [], toolCallId = "" } = message;
  const { content } = toOpenAIMessage(message);
  if (role === "tool") return new ToolMessage({ content, tool_call_id: toolCallId });
  if (role !== "assistant") return role === "user" ? new HumanMessage({ content }) : new SystemMessage({ content });
  const calls = toolCalls.map(({ id, name, arguments: text }) => ({ id, name, args: parseArguments(text) ?? {} }));
  const additional_kwargs = reasoning ? { reasoning_content: reasoning } : {};
  return new AIMessage({ content, tool_calls: calls, additional_kwargs });
}

function toolChoiceOf(choice: unknown): ToolChoice | undefined {
  if (choice === "any") return "required";
  const isName = typeof choice === "string" && !["auto", "none", "required"].includes(choice);
  return isName ? { name: choice } : fromOpenAIToolChoice(choice);
}

/** LangChain's agents compact on its `ContextOverflowError`, which they know by this mark. Early versions lack it. */
function markOverflow(error: unknown): void {
  if (hasCode(error, "CONTEXT_OVERFLOW"))
    Object.assign(error as Error, { [Symbol.for("langchain.error.context-overflow")]: true });
}

function closingChunk({ usage, reasoningTokens, stopReason, window }: Completion): ChatGenerationChunk {
  const { promptTokens, generatedTokens, cachedTokens } = usage;
  const message = new AIMessageChunk({
    content: "",
    response_metadata: { finish_reason: finishReasonOf(stopReason), omitted_messages: window.omitted },
    usage_metadata: {
      input_tokens: promptTokens,
      output_tokens: generatedTokens,
      total_tokens: promptTokens + generatedTokens,
      input_token_details: { cache_read: cachedTokens },
      output_token_details: { reasoning: reasoningTokens },
    },
  });
  return new ChatGenerationChunk({ text: "", message });
}
