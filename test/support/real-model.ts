import { progressPrinter } from "../../src/cli/terminal";
import { resolveModel } from "../../src/models/resolve";

/** The model behind `npm start`. */
export const REAL_MODEL = "hf:HuggingFaceTB/SmolLM2-360M-Instruct";
export const REAL_EMBEDDER = "hf:sentence-transformers/all-MiniLM-L6-v2";
export const REAL_RERANKER = "hf:cross-encoder/ms-marco-MiniLM-L6-v2";
export const REAL_VISION_MODEL = "hf:HuggingFaceTB/SmolVLM-256M-Instruct";

/** Fetches the models once, before the tests that share them. */
export async function setup(): Promise<void> {
  for (const source of [REAL_MODEL, REAL_EMBEDDER, REAL_RERANKER, REAL_VISION_MODEL])
    await resolveModel(source, { onProgress: progressPrinter() });
}
