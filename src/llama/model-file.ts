import { open } from "node:fs/promises";
import { hasCode, KvchatError } from "../core/errors";
import { readRange, withFile } from "../core/files";

const SHARD = /-\d{5}-of-(\d{5})\.gguf$/;

export function isHubName(source: string): boolean {
  return /^hf:/i.test(source);
}

/** Every file of a split model, given any one of them; otherwise just `path`. */
export function shardsOf(path: string): string[] {
  const total = SHARD.exec(path)?.[1];
  if (total === undefined || Number(total) === 0) return [path];
  const shard = (index: number): string => path.replace(SHARD, `-${String(index + 1).padStart(5, "0")}-of-$1.gguf`);
  return Array.from({ length: Number(total) }, (_, index) => shard(index));
}

/** Names the faults that llama.cpp would only report as "failed to load". */
export async function requireGguf(path: string): Promise<void> {
  if (isHubName(path))
    throw new KvchatError(
      "INVALID_ARGUMENT",
      `A file's path is needed here, which pullModel("${path}") from "kvchat" gives`,
    );
  const start = await readStart(path);
  if (start.startsWith("GGUF")) return;
  if (start === "") throw new KvchatError("INVALID_MODEL", `${path} is empty. Download it again.`);
  let hint = "";
  if (start.startsWith("version https://git-lfs")) hint = ': it is a Git LFS pointer, so run "git lfs pull"';
  else if (start[8] === "{") hint = ': it looks like safetensors, which "hf:owner/repo" can convert';
  throw new KvchatError("INVALID_MODEL", `${path} is not a GGUF file${hint}`);
}

async function readStart(path: string): Promise<string> {
  const start = await withFile(open(path), (file) => readRange(file, 0, 32)).catch((cause) => {
    if (hasCode(cause, "ENOENT")) throw new KvchatError("NOT_FOUND", `The model file ${path} does not exist`);
    const reason = hasCode(cause, "EISDIR") ? "it is a folder; name a .gguf file" : cause.message;
    throw new KvchatError("INVALID_MODEL", `Cannot read ${path}: ${reason}`, { cause });
  });
  return start.toString("latin1");
}

/** ggml asserts on these in its compute threads, where a failure would end the process. */
export function requireSoundMetadata(path: string, metadata: Record<string, string>): void {
  for (const [key, value] of Object.entries(metadata)) {
    if (/(epsilon|_eps)$/.test(key) && /^-|nan/i.test(value))
      throw new KvchatError("INVALID_MODEL", `${path} is damaged: its ${key} is ${value}, and must not be negative`);
  }
}

export function explainLoadFailure(path: string, cause: Error): KvchatError {
  const truncated = /not within the file bounds|failed to read|exceeds remaining/.test(cause.message);
  const fault = truncated ? "is truncated or damaged. Download it again" : "cannot be loaded";
  return new KvchatError("INVALID_MODEL", `${path} ${fault}. llama.cpp says: ${cause.message}`, { cause });
}
