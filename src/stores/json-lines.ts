import type { FileHandle } from "node:fs/promises";
import { KvchatError } from "../core/errors";
import { readRange } from "../core/files";
import { breathe } from "../core/lifetime";
import type { StoredRecord } from "./store";

/**
 * A log file needs no lock, so a killed writer blocks no one. Each line names the version that it follows,
 * and the first line to follow a version wins. Losers of a race and lines torn by a crash are passed over.
 */
export interface Line extends StoredRecord {
  previous: string | null;
  /** A staged file with this version takes the log's place. */
  isReplaced?: true;
}

const NEWLINE = 10;
const TAIL_BYTES = 2 ** 14;

function* splitLines(bytes: Buffer): Generator<string> {
  for (let start = 0; start < bytes.length; ) {
    const found = bytes.indexOf(NEWLINE, start);
    const end = found < 0 ? bytes.length : found;
    yield bytes.toString("utf8", start, end).trim();
    start = end + 1;
  }
}

function parseLine(text: string): Line | undefined {
  try {
    const line = JSON.parse(text);
    return typeof line.version === "string" && line.previous !== undefined && typeof line.data === "object"
      ? line
      : undefined;
  } catch {
    return undefined;
  }
}

export async function parseLog(bytes: Buffer, path: string): Promise<Line[]> {
  const records: Line[] = [];
  const versions = new Set<string | null>([null]);
  let [number, unreadable] = [0, 0];
  const damaged = (line: number): KvchatError => new KvchatError("DAMAGED", `${path} is damaged at line ${line}`);
  for (const text of splitLines(bytes)) {
    number++;
    const line = parseLine(text);
    if (line === undefined) {
      if (text !== "" && !text.startsWith('{"kvchat"')) unreadable = number;
      continue;
    }
    if (!versions.has(line.previous)) throw damaged(unreadable || number);
    if (line.previous === (records.at(-1)?.version ?? null)) {
      records.push(line);
      versions.add(line.version);
    }
    unreadable = 0;
    await breathe();
  }
  // A torn last line has no end; one that has was changed after it was written.
  if (records.length === 0 || (unreadable > 0 && bytes.at(-1) === NEWLINE)) throw damaged(unreadable || 1);
  return records;
}

/** `version` is null if none follows, and undefined if the log lacks the one asked about. */
type Successor = { version: string | null | undefined; isTorn: boolean };

/** The version that follows `previous`. Reads only the tail. */
export async function successorOf(file: FileHandle, previous: string): Promise<Successor> {
  const { size } = await file.stat();
  for (let length = Math.min(size, TAIL_BYTES); ; length = Math.min(size, 4 * length)) {
    const bytes = await readRange(file, size - length, length);
    const lines = [...splitLines(bytes)].slice(length < size ? 1 : 0);
    const mentions = lines.filter((text) => text.includes(previous)).flatMap((text) => parseLine(text) ?? []);
    const isTorn = bytes.at(-1) !== NEWLINE;
    if (mentions.some(({ version }) => version === previous))
      return { version: mentions.find((line) => line.previous === previous)?.version ?? null, isTorn };
    if (length === size) return { version: undefined, isTorn };
  }
}
