import { styleText } from "node:util";
import type { Progress } from "../core/progress";

/** Text from a model or a file must not steer the terminal. */
export function printable(text: string): string {
  return text.replace(/[^\P{Cc}\n\t]/gu, (control) => (control === "\r" ? "" : "\uFFFD"));
}

/** Goes to stderr, so that stdout holds only the replies. */
export function note(text: string): void {
  console.error(dim(text));
}

export function dim(text: string): string {
  return process.stderr.isTTY && process.stderr.hasColors() ? styleText("dim", printable(text)) : printable(text);
}

export function printFields(fields: Record<string, string>): void {
  for (const [name, value] of Object.entries(fields)) console.log(printable(name.padEnd(13) + value));
}

export function preview(text: string): string {
  const line = text.slice(0, 200).replace(/\s+/g, " ").trim();
  return line.length > 60 ? `${[...line].slice(0, 59).join("")}…` : line;
}

export function megabytes(bytes: number): string {
  return `${(bytes / 1e6).toFixed(1)} MB`;
}

const STAGES = { download: "Downloading", convert: "Converting to GGUF", load: "Loading" };

/** Redraws one line on a terminal; elsewhere prints each tenth of the slow stages. */
export function progressPrinter(): (progress: Progress) => void {
  let shown = "";
  return ({ stage, fraction }) => {
    const live = process.stderr.isTTY;
    const line = `${STAGES[stage]} ${live ? Math.floor(fraction * 100) : Math.floor(fraction * 10) * 10}%`;
    if (line === shown || (!live && stage === "load")) return;
    shown = line;
    process.stderr.write(live ? `\r\x1b[K${fraction < 1 ? line : ""}` : `${line}\n`);
  };
}
