import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";
import { type EngineOptions, type LocalEngine, loadEngine, type MessageInput } from "kvchat";
import { words } from "../../../test/support/random";
import { randomModel } from "../../../test/support/random-model";
import { root } from "../../shell";

setFlagsFromString("--expose-gc");
const collectGarbage: () => void = runInNewContext("gc");

export async function settledMemory(): Promise<{ heapMb: number; rssMb: number }> {
  for (let round = 0; round < 3; round++) {
    collectGarbage();
    await setTimeout(10);
  }
  const { heapUsed, arrayBuffers, rss } = process.memoryUsage();
  return { heapMb: (heapUsed + arrayBuffers) / 1e6, rssMb: rss / 1e6 };
}

/** The time that `work` takes, the longest that it holds the event loop, and how far it raises resident memory. */
export async function observe(work: () => unknown): Promise<{ ms: number; stallMs: number; extraMb: number }> {
  const { rssMb } = await settledMemory();
  const startedAt = performance.now();
  let [last, stallMs, peak] = [startedAt, 0, 0];
  const sample = (): void => {
    stallMs = Math.max(stallMs, performance.now() - last);
    peak = Math.max(peak, process.memoryUsage.rss());
    last = performance.now();
  };
  const timer = setInterval(sample, 1);
  try {
    await work();
  } finally {
    clearInterval(timer);
  }
  sample();
  return { ms: performance.now() - startedAt, stallMs, extraMb: Math.max(0, peak / 1e6 - rssMb) };
}

/** How long a program runs, and its peak resident memory (Linux only). */
export async function observeProcess(program: string, args: string[]): Promise<{ ms: number; peakMb: number }> {
  const startedAt = performance.now();
  const child = spawn(program, args, { cwd: root, stdio: "ignore" });
  let peak = 0;
  const timer = setInterval(() => {
    peak = Number(/VmHWM:\s+(\d+)/.exec(readFileSync(`/proc/${child.pid}/status`, "utf8"))?.[1] ?? peak);
  }, 20);
  const [status] = await once(child, "exit");
  clearInterval(timer);
  if (status !== 0) throw new Error(`${program} ended with ${status}`);
  return { ms: performance.now() - startedAt, peakMb: (peak * 1024) / 1e6 };
}

/** A model so small that what is measured is kvchat's own work. */
export async function tinyEngine(options: EngineOptions = {}, vocabulary?: string): Promise<LocalEngine> {
  return loadEngine(await randomModel({ wholeWords: true, ...(vocabulary && { vocabulary, quantization: "Q8_0" }) }), {
    threads: 1,
    ...options,
  });
}

export function history(length: number): MessageInput[] {
  return Array.from({ length }, (_, index) => ({
    role: index % 2 ? "assistant" : "user",
    content: `${words(20, index)} item${index}`,
  }));
}

export function scratchFolder(): string {
  const folder = mkdtempSync(join(tmpdir(), "kvchat-bench-"));
  process.once("exit", () => rmSync(folder, { recursive: true, force: true }));
  return folder;
}
