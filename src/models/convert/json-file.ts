import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { KvchatError } from "../../core/errors";

export async function readJson<T>(folder: string, name: string): Promise<T> {
  try {
    return JSON.parse(await readFile(join(folder, name), "utf8"));
  } catch (cause) {
    throw new KvchatError("INVALID_MODEL", `Cannot read the model's ${name}: ${(cause as Error).message}`, { cause });
  }
}
