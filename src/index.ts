export { fromOpenAIMessages } from "./adapters/openai-format";
export type { BlobInfo, BlobStore } from "./cache/blobs/blob-store";
export type { Behaviour } from "./conversation/behaviour";
export { Conversation, type ConversationOptions, type CreateOptions } from "./conversation/conversation";
export type { Branch } from "./conversation/history";
export type { StoreLocation } from "./conversation/journal";
export type { Message, MessageInput, Timings } from "./conversation/message";
export type { ToolAnswer } from "./conversation/placement";
export type { Reply, ReplyResult, WindowReport } from "./conversation/reply";
export type { ReplyOptions, SendOptions } from "./conversation/send-options";
export type { ConversationJson } from "./conversation/transcript";
export type {
  Engine,
  GenerationOptions,
  ReplyEvent,
  Role,
  StopReason,
  TokenLogprob,
  ToolCall,
  ToolChoice,
  Usage,
} from "./engine/engine";
export type { CacheOptions, EngineOptions } from "./engine/engine-options";
export { loadEngine } from "./engine/load-engine";
export type { EngineStats, LocalEngine } from "./engine/local-engine";
export { type ErrorCode, KvchatError } from "./errors";
export type { Json, JsonObject } from "./json";
export type { Progress } from "./models/progress";
export { type OpenAIMessage, toOpenAIMessages } from "./prompt/openai-messages";
export { fileStore } from "./stores/file";
export { type MemoryStoreOptions, memoryStore } from "./stores/memory";
export type { ConversationPage, ListOptions, Store, StoredRecord, StoreKey, StoreOptions } from "./stores/store";
export type { Schema } from "./tools/schema";
export { type Tool, type ToolContext, type ToolOptions, tool } from "./tools/tool";
export type { HistoryView, Window, WindowPolicy, WindowView } from "./window/policy";
export { type RecallOptions, recall } from "./window/recall";
export { type SummarizeOptions, type SummaryRequest, summarize } from "./window/summarize";
export { type TruncateHeadOptions, truncateHead } from "./window/truncate-head";
