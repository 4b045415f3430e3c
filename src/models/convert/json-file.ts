import { existsSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { rethrowAs } from "../../core/errors";

export function readJson<T>(folder: string, name: string): Promise<T> {
  const reading = readFile(join(folder, name), "utf8");
  return reading.then(JSON.parse).catch(rethrowAs("INVALID_MODEL", `Cannot read the model's ${name}`));
}

export async function readJsonIfAny<T>(folder: string, name: string): Promise<T | undefined> {
  return existsSync(join(folder, name)) ? readJson(folder, name) : undefined;
}
