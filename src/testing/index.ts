export type { Canned, ScriptedOptions } from "../engines/scripted";
export { type RecordedRequest, type ScriptedEngine, type ScriptedReply, scriptedEngine } from "../engines/scripted";
export { type ConformanceCheck, type StoreFactory, storeConformance } from "./store-conformance";
