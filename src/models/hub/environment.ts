// The variables and files that Hugging Face's own tools read, so that one login and one cache serve both.
import { readFile } from "node:fs/promises";
import { homedir } from "node:os";
import { join } from "node:path";

const { env } = process;

export function hubUrl(): string {
  return env.HF_ENDPOINT?.replace(/\/$/, "") || "https://huggingface.co";
}

export function cacheFolder(): string {
  return env.HF_HUB_CACHE || env.HUGGINGFACE_HUB_CACHE || join(homeFolder(), "hub");
}

export function isOffline(): boolean {
  return isOn(env.HF_HUB_OFFLINE);
}

/** How long the hub may be silent. */
export function timeoutMs(): number {
  return 1000 * (Number(env.HF_HUB_DOWNLOAD_TIMEOUT) || 60);
}

/** HF_TOKEN, or the one that `hf auth login` saved. */
export async function accessToken(): Promise<string | undefined> {
  const saved = (): Promise<string> =>
    readFile(env.HF_TOKEN_PATH || join(homeFolder(), "token"), "utf8").catch(() => "");
  const given = env.HF_TOKEN || env.HUGGING_FACE_HUB_TOKEN;
  return (given || (isOn(env.HF_HUB_DISABLE_IMPLICIT_TOKEN) ? "" : await saved())).trim() || undefined;
}

function homeFolder(): string {
  return env.HF_HOME || join(env.XDG_CACHE_HOME || join(homedir(), ".cache"), "huggingface");
}

function isOn(value: string = ""): boolean {
  return /^(1|true|yes|on)$/i.test(value);
}
