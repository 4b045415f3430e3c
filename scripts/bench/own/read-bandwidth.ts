// Prints the GB/s at which some threads, together, read memory. Usage: read-bandwidth THREADS
import { once } from "node:events";
import { Worker } from "node:worker_threads";
import { median, repeated, timed } from "../statistics";

const BYTES = 2 ** 31;
// Looking for a byte that is not there is the C library's memchr, which runs as fast as memory delivers.
const READER = `const { parentPort, workerData } = require("node:worker_threads");
  const memory = Buffer.alloc(workerData, 1);
  parentPort.on("message", () => parentPort.postMessage(memory.indexOf(0)));`;

async function main(threads: number): Promise<void> {
  const workerData = Math.floor(BYTES / threads) - 1;
  const readers = Array.from({ length: threads }, () => new Worker(READER, { eval: true, workerData }));
  const readAll = (): Promise<unknown> => {
    for (const reader of readers) reader.postMessage("read");
    return Promise.all(readers.map((reader) => once(reader, "message")));
  };
  await readAll();
  console.log(BYTES / 1e6 / median(await repeated(15, () => timed(readAll))));
  process.exit(0);
}

void main(Number(process.argv[2]));
