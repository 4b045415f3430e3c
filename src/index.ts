export {
  Conversation,
  type ConversationJson,
  type ConversationOptions,
  type SendOptions,
} from "./conversation/conversation";
export type { Branch } from "./conversation/history";
export type { Message, MessageInput, Timings } from "./conversation/message";
export type { Reply, ReplyResult, WindowReport } from "./conversation/reply";
export type { Engine, GenerationOptions, ReplyEvent, Role, StopReason, Usage } from "./engine/engine";
export { type CacheOptions, type EngineOptions, loadEngine } from "./engine/load-engine";
export type { EngineStats, LocalEngine } from "./engine/local-engine";
export { type ErrorCode, KvchatError } from "./errors";
export type { Json, JsonObject } from "./json";
export type { Progress } from "./models/progress";
export type { HistoryView, Window, WindowPolicy, WindowView } from "./window/policy";
export { type RecallOptions, recall } from "./window/recall";
export { type SummarizeOptions, type SummaryRequest, summarize } from "./window/summarize";
export { type TruncateHeadOptions, truncateHead } from "./window/truncate-head";
