export type { KvType, MemoryKind, ModelInfo } from "../../binding/addon";
export { type ErrorCode, KvchatError } from "../errors";
export { Context, type ContextOptions, type DecodeResult, type Run } from "./context";
export { type LoraAdapter, Model, type ModelOptions } from "./model";
export { Sampler } from "./sampler";
export type { SamplingOptions } from "./sampling-options";
export { defaultThreads } from "./threads";
export { type EncodeOptions, Tokenizer } from "./tokenizer";
