export { type RecordedRequest, type ScriptedEngine, type ScriptedReply, scriptedEngine } from "./scripted-engine";
export { type ConformanceCheck, type StoreFactory, storeConformance } from "./store-conformance";
