import type { ResolveOptions } from "../core/progress";

/** The path of the GGUF that `source` names, fetched first if need be. */
export async function resolveModel(source: string, options: ResolveOptions): Promise<string> {
  if (!/^hf:/i.test(source)) return source;
  // The hub client takes longer to import than all of kvchat.
  const { resolveHubModel } = await import("./hub.js");
  return resolveHubModel(source, options);
}
