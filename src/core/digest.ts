import { createHash } from "node:crypto";

/** 128 bits of SHA-256, in hex: safe as a file name or key, whatever went in. */
export function digest(...parts: (string | NodeJS.ArrayBufferView)[]): string {
  const hash = createHash("sha256");
  for (const part of parts) hash.update(part);
  return hash.digest("hex").slice(0, 32);
}
