import { shardsOf } from "../llama/model-file";

/** The usual balance of size and quality first. */
const PREFERRED_QUANTS = ["Q4_K_M", "Q4_K_S", "Q5_K_M", "Q4_0", "Q6_K", "Q8_0"];
const COMPANION = /(^|[/._-])(mmproj|imatrix|mtp|lora)([._-]|$)/i;

export function modelGgufs(files: readonly string[]): string[] {
  return files.filter((file) => /\.gguf$/i.test(file) && !COMPANION.test(file)).sort();
}

/** The GGUF, or all its shards, for `quant` or the default; undefined unless they are all in `files`. */
export function chooseGguf(files: readonly string[], quant: string | undefined): string[] | undefined {
  const whole = modelGgufs(files).filter((file) => shardsOf(file).every((shard) => files.includes(shard)));
  const named = (label: string): string | undefined => {
    const pattern = new RegExp(`(^|[/._-])${label.replaceAll(".", "\\.")}([/.-]|$)`, "i");
    return whole.filter((file) => pattern.test(file)).sort((a, b) => a.length - b.length)[0];
  };
  const chosen = quant ? named(quant) : (PREFERRED_QUANTS.map(named).find(Boolean) ?? whole[0]);
  return chosen === undefined ? undefined : shardsOf(chosen);
}

/** Q8_0 is the fastest on a CPU, and loses little. */
export function chooseProjector(files: readonly string[]): string | undefined {
  const found = files.filter((file) => /mmproj.*\.gguf$/i.test(file)).sort();
  return [/q8_0/i, /[^b]f16/i, /bf16/i, /./].map((kind) => found.find((file) => kind.test(file))).find(Boolean);
}
