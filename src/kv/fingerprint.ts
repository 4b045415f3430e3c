import { createHash } from "node:crypto";
import { createReadStream } from "node:fs";
import { readFile, realpath, stat } from "node:fs/promises";
import { homedir } from "node:os";
import { join } from "node:path";
import { digest } from "../core/digest";
import { KvchatError } from "../core/errors";
import { writeAtomically } from "../core/files";
import type { Fingerprint } from "../core/saved-kv";
import type { Model } from "../llama/model";

/** llama.cpp's sequence state has no version of its own, so this is the git tree in vendor/pin.json. */
export const STATE_FORMAT = "1a2271a5bca9add580b7f942c71f7bb5e7cd030f";

/**
 * Notes the files as they are now, and returns a function that hashes them on first use. Every byte
 * counts, since a fine-tune may change few; each file's hash is remembered until the file changes.
 */
export async function fingerprinter(
  { shards, adapters }: Model,
  kvType: string,
  projector?: string,
): Promise<() => Promise<Fingerprint>> {
  const weights = await Promise.all([...shards, projector ?? []].flat().map(identify));
  const tunings = await Promise.all(adapters.map(async ({ path, scale }) => ({ ...(await identify(path)), scale })));
  const compute = async (): Promise<Fingerprint> => {
    const tuned = await Promise.all(tunings.map(async (file) => `${(await hashOf(file)).slice(0, 32)}*${file.scale}`));
    const hashes = await Promise.all(weights.map(hashOf));
    return { weights: digest(...hashes), adapters: tuned.join(), stateFormat: STATE_FORMAT, kvType };
  };
  let result: Promise<Fingerprint> | undefined;
  return () => {
    result ??= compute().catch((error) => {
      result = undefined;
      throw error;
    });
    return result;
  };
}

type FileIdentity = { path: string; stamp: string };

async function identify(given: string): Promise<FileIdentity> {
  const path = await realpath(given);
  const { size, ino, mtimeNs, ctimeNs } = await stat(path, { bigint: true });
  return { path, stamp: digest([path, size, ino, mtimeNs, ctimeNs].join()) };
}

async function hashOf({ path, stamp }: FileIdentity): Promise<string> {
  const note = join(process.env.XDG_CACHE_HOME || join(homedir(), ".cache"), "kvchat/fingerprints", stamp);
  const known = await readFile(note, "utf8").catch(() => "");
  if (/^[0-9a-f]{64}$/.test(known)) return known;
  const hash = createHash("sha256");
  for await (const chunk of createReadStream(path, { highWaterMark: 2 ** 21 })) hash.update(chunk);
  if ((await identify(path)).stamp !== stamp)
    throw new KvchatError("INVALID_MODEL", `${path} has changed since it was loaded`);
  const hex = hash.digest("hex");
  // Without a writable cache folder, the file is simply read again next time.
  await writeAtomically(note, (file) => file.writeFile(hex), { durable: false }).catch(() => {});
  return hex;
}

const DIFFERENCES: Fingerprint = {
  weights: "another model",
  adapters: "other adapters",
  stateFormat: "another version of llama.cpp",
  kvType: "another KV type",
};

export function describeMismatch(saved: Fingerprint, own: Fingerprint): string | undefined {
  const part = (Object.keys(DIFFERENCES) as (keyof Fingerprint)[]).find((name) => saved[name] !== own[name]);
  return part && `The KV state was made with ${DIFFERENCES[part]}`;
}
