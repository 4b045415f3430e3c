import { posix } from "node:path";
import { shardsOf } from "../../llama/model-file";

const QUANT =
  /(?<=^|[/._-])(?:UD-)?(?:[IT]?Q(\d)(?:_[A-Z0-9]{1,2})*|(?:MX|NV)FP(4)(?:_MOE)?|B?F(16)|F(32))(?=[/._-]|$)/gi;
/** Bits a weight, by the usual balance of size and quality. 0 is for a name that does not say. */
const PREFERRED_BITS = [4, 5, 6, 8, 0, 3, 2, 1, 16, 32];
const PREFERRED_KINDS = [/_K_M$/i, /_K_XL$/i, /_K(_\w+)?$/i, /FP4/i, /_0$/, /^/];
const COMPANIONS = "imatrix|lora|mtp|eagle\\d*|dflash|dspark|draft";
/** A file that begins so is no chat model. One that only mentions it may be, as one with prediction layers built in is. */
const BEGINS_AS_COMPANION = new RegExp(`^(${COMPANIONS})[._-]`, "i");
const MENTIONS_COMPANION = new RegExp(`(^|[/._-])(${COMPANIONS})[/._-]`, "i");

export function isProjector(file: string): boolean {
  return /mmproj.*\.gguf$/i.test(file);
}

/** The GGUFs that are models in their own right. */
export function modelGgufs(files: readonly string[]): string[] {
  const ggufs = anyGgufs(files).filter((file) => !BEGINS_AS_COMPANION.test(posix.basename(file)));
  const plain = ggufs.filter((file) => !MENTIONS_COMPANION.test(file));
  return plain.length > 0 ? plain : ggufs;
}

/** The GGUF, or all its shards, for `quant` or the default; undefined unless they are all in `files`. */
export function chooseGguf(files: readonly string[], quant: string | undefined): string[] | undefined {
  const isWhole = (file: string): boolean => shardsOf(file).every((shard) => files.includes(shard));
  const models = modelGgufs(files).filter(isWhole);
  const byName = anyGgufs(files).filter((file) => isWhole(file) && stemOf(file).toLowerCase() === quant?.toLowerCase());
  const pattern = new RegExp(`(^|[/._-])${quant?.replaceAll(".", "\\.")}([/.-]|$)`, "i");
  const candidates = quant ? models.filter((file) => pattern.test(file)) : models;
  const [chosen] = [...byName, ...candidates.sort((a, b) => rankOf(a) - rankOf(b) || a.length - b.length)];
  return chosen === undefined ? undefined : shardsOf(chosen);
}

/** What names a file after the colon of `hf:owner/repo:`, among these others. */
export function labelOf(file: string, others: readonly string[]): string {
  const quant = quantOf(file)?.[0];
  const isClear = others.every((other) => other === file || quantOf(other)?.[0] !== quant);
  return quant && isClear && modelGgufs(others).includes(file) ? quant : stemOf(file);
}

/** Q8_0 is the fastest on a CPU, and loses little. */
export function chooseProjector(files: readonly string[]): string | undefined {
  const found = files.filter(isProjector).sort();
  return [/q8_0/i, /[^b]f16/i, /bf16/i, /./].map((kind) => found.find((file) => kind.test(file))).find(Boolean);
}

function anyGgufs(files: readonly string[]): string[] {
  return files.filter((file) => /\.gguf$/i.test(file) && !isProjector(file)).sort();
}

function stemOf(file: string): string {
  return posix.basename(file).replace(/(-\d{5}-of-\d{5})?\.gguf$/i, "");
}

function quantOf(file: string): RegExpMatchArray | undefined {
  return [...file.matchAll(QUANT)].at(-1);
}

/** The lowest is the best default. */
function rankOf(file: string): number {
  const [label = "", ...bits] = quantOf(file) ?? [];
  const byBits = PREFERRED_BITS.indexOf(Number(bits.find(Boolean) ?? 0));
  return byBits * PREFERRED_KINDS.length + PREFERRED_KINDS.findIndex((kind) => kind.test(label));
}
