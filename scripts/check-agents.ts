// Installs Codex CLI and opencode, and runs each through a tool loop against the server (Linux and macOS).
import { mkdirSync } from "node:fs";
import { join } from "node:path";
import { packageFile, root, run } from "./shell";

const folder = join(root, ".cache/agents");
const opencode = `opencode-${process.platform}-${process.arch}`;

mkdirSync(folder, { recursive: true });
run("npm", ["install", "--prefix", folder, "--ignore-scripts", "@openai/codex@latest", `${opencode}@latest`]);
run(process.execPath, [packageFile("vitest", "vitest.mjs"), "run", "test/server/agents"], {
  KVCHAT_TEST_CODEX: join(folder, "node_modules/.bin/codex"),
  KVCHAT_TEST_OPENCODE: join(folder, "node_modules", opencode, "bin/opencode"),
});
