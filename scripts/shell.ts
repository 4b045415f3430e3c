import { execFileSync } from "node:child_process";
import { join } from "node:path";

export const root: string = join(__dirname, "..");

export function announce(step: string): void {
  console.error(`kvchat: ${step}`);
}

/** Output goes to stderr, so that set-up leaves stdin and stdout to the chat. */
export function run(command: string, args: string[], env: NodeJS.ProcessEnv = {}): void {
  execFileSync(command, args, { cwd: root, stdio: ["ignore", 2, 2], env: { ...process.env, ...env } });
}

export function capture(command: string, args: string[], cwd: string = root): string {
  return execFileSync(command, args, { cwd, encoding: "utf8", stdio: "pipe", maxBuffer: 1 << 28 }).trim();
}

/** A file of an installed package, for Node to run the same way on every platform. */
export function packageFile(name: string, file: string): string {
  return join(root, "node_modules", name, file);
}
