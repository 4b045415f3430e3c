import { spawn } from "node:child_process";
import { once } from "node:events";
import { join } from "node:path";
import { text } from "node:stream/consumers";

export const root = join(__dirname, "../..");
export const cli = join(root, "dist/src/cli/main.js");

/** Runs Node in the project's folder, where `require("kvchat")` is the built package. */
export async function runNode(args, { input = "", env = {}, cwd = root } = {}) {
  const child = spawn(process.env.KVCHAT_TEST_NODE ?? process.execPath, args, {
    cwd,
    env: { ...process.env, ...env },
    timeout: 100_000,
  });
  child.stdin.end(input);
  const [stdout, stderr, [status, signal]] = await Promise.all([
    text(child.stdout),
    text(child.stderr),
    once(child, "exit"),
  ]);
  return { stdout, stderr, status, signal };
}

export function runScript(body, options = {}) {
  return runNode(["-e", `const kvchat = require("kvchat"); (async () => { ${body} })()`], options);
}
