export type { Behaviour, ReplyDefaults } from "./conversation/behaviour";
export type {
  Answers,
  CallOptions,
  ConversationOptions,
  CreateOptions,
  MaybeSchema,
  OpenOrCreateOptions,
  ReplyTo,
  SendOptions,
  TurnOptions,
} from "./conversation/conversation";
export { Conversation } from "./conversation/conversation";
export type { OwnerLocation } from "./conversation/deletion";
export type { Branch } from "./conversation/history";
export type { StoreLocation } from "./conversation/journal";
export type { ToolAnswer } from "./conversation/placement";
export type { ConversationJson } from "./conversation/transcript";
export type { ToolCall, ToolChoice, ToolDefinition } from "./core/calls";
export type { Claim } from "./core/claims";
export type { Blobs, Engine, GenerationHooks, PrepareOptions, PromptRequest, Snapshots } from "./core/engine";
export { type ErrorCode, KvchatError } from "./core/errors";
export type { CallDelta, Generation, ReplyEvent, StopReason, TokenLogprob, Usage } from "./core/generation";
export type { GenerationOptions } from "./core/generation-options";
export type { ImagePart } from "./core/images";
export type { Json, JsonObject } from "./core/json";
export type { Message, MessageInput, PromptMessage, Role, Timings } from "./core/messages";
export type { OpenAICall } from "./core/openai-shape";
export { type OpenAIMessage, type OpenAIPart, toOpenAIMessages } from "./core/openai-shape";
export type { Content, Part, PartInput, TextPart } from "./core/parts";
export type { Progress } from "./core/progress";
export type { Reply, ReplyResult, WindowReport } from "./core/reply";
export type { SavedKv } from "./core/saved-kv";
export type { Reasoning } from "./core/template-options";
export { type Embedder, loadEmbedder } from "./encoders/embedder";
export type { EncoderOptions, EncodeTextsOptions } from "./encoders/encoder";
export { loadReranker, type RankedDocument, type Reranker } from "./encoders/reranker";
export type { CacheOptions, EngineOptions } from "./engines/local/engine-options";
export { loadEngine } from "./engines/local/load-engine";
export type { EngineStats, LocalEngine } from "./engines/local/local-engine";
export type { CompleteOptions, TextCompletion } from "./engines/local/raw-completion";
export type { BlobInfo, BlobStore } from "./kv/blobs/blob-store";
export type { BlobStats } from "./kv/blobs/deadlines";
export { type PullOptions, pullModel } from "./models/pull-model";
export { fromOpenAIMessages } from "./protocols/documents";
export type { HitCounts } from "./scheduler/admission";
export { fileStore } from "./stores/file";
export { type MemoryStoreOptions, memoryStore } from "./stores/memory";
export type { ConversationPage, ListOptions, Store, StoredRecord, StoreKey, StoreOptions } from "./stores/store";
export type { ReplyOptions } from "./turn/reply-options";
export type { Schema, StandardSchema, ValueOf } from "./turn/tools/schema";
export type { Handler } from "./turn/tools/tool";
export { type Tool, type ToolContext, type ToolOptions, tool } from "./turn/tools/tool";
export type { CompletionSettings } from "./turn/whole-history/request";
export type { ContextRequest, ContextSource } from "./turn/window/context";
export type { HistoryView } from "./turn/window/history-view";
export type { Window, WindowPolicy, WindowView } from "./turn/window/policy";
export { type RecallOptions, recall } from "./turn/window/recall";
export { type SummarizeOptions, type SummaryRequest, summarize } from "./turn/window/summarize";
export { type TruncateHeadOptions, truncateHead } from "./turn/window/truncate-head";
