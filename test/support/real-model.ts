import { progressPrinter } from "../../src/cli/terminal";
import { resolveModel } from "../../src/models/resolve";

/** The model behind `npm start`. */
export const REAL_MODEL = "hf:HuggingFaceTB/SmolLM2-360M-Instruct";

/** Fetches the model once, before the tests that share it. */
export async function setup(): Promise<void> {
  await resolveModel(REAL_MODEL, { onProgress: progressPrinter() });
}
