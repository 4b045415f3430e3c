import type { ChecksummerHandle } from "../../binding/addon";
import { addon } from "../../binding/load";
import { expectFixedBytes } from "./arguments";

let checksummer: ChecksummerHandle | undefined;

/** The low 32 bits of XXH3, worked out off the event loop. */
export async function xxh3(bytes: Uint8Array): Promise<number> {
  checksummer ??= addon().checksummerCreate();
  return addon().checksum(checksummer, expectFixedBytes(bytes, "the bytes"));
}
