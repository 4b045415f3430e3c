// A small file beside a log has a copy of its title, so that a listing need not read the log.
import { existsSync } from "node:fs";
import { readFile, rm, writeFile } from "node:fs/promises";

/** It is written in place, so that a crash leaves no second file that deleting would miss. */
export async function writeTitle(log: string, title: string): Promise<void> {
  if (title) await writeFile(pathOf(log), JSON.stringify(title), { mode: 0o600, flush: true });
  // The log may have been deleted meanwhile.
  if (!title || !existsSync(log)) await rm(pathOf(log), { force: true });
}

/** One that is half written counts as none. */
export function readTitle(log: string): Promise<string | undefined> {
  return readFile(pathOf(log), "utf8")
    .then((text) => String(JSON.parse(text)))
    .catch(() => undefined);
}

export async function removeLog(log: string): Promise<void> {
  for (const path of [pathOf(log), log]) await rm(path, { force: true });
}

function pathOf(log: string): string {
  return `${log}.title`;
}
