import { invalid } from "../../core/checks";

const SOURCE = /^hf:(\w[\w.-]*\/\w[\w.-]*)(?::([\w.-]+))?$/i;

export type HubSource = { repo: string; quant: string | undefined };

export function readHubSource(source: string): HubSource {
  const [, repo, quant] = SOURCE.exec(source.trim()) ?? [];
  if (repo === undefined) throw invalid("hf:owner/repo or hf:owner/repo:quant", "the model", source);
  return { repo, quant };
}
