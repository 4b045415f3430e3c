import { mkdirSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { expect, test } from "vitest";
import { temporaryFolder } from "./support/engines";
import { root, runNode } from "./support/processes";

test("the layer rule refuses imports upwards, sideways, of the binding, and from unlisted folders", async () => {
  const files = {
    "core/a.ts": 'import type { Turn } from "../turn/turn";',
    "prompt/a.ts": 'export { x } from "../output/x";',
    "output/a.ts": 'import { x } from "../prompt/x";\nimport { addon } from "../../binding/load";',
    "llama/a.ts": 'import { addon } from "../../binding/load";',
    "kv/a.ts": 'await import("./blobs/s3.js");',
    "utils/a.ts": "",
  };
  const folder = temporaryFolder();
  for (const [name, source] of Object.entries(files)) {
    mkdirSync(dirname(join(folder, name)));
    writeFileSync(join(folder, name), source);
  }
  const { status, stderr } = await runNode(["--import", "tsx", join(root, "scripts/lint-layers.ts"), folder]);
  expect([status, ...stderr.trim().split("\n").sort()]).toEqual([
    1,
    "src/core/a.ts must not import src/turn/turn",
    "src/kv/a.ts must not import src/kv/blobs/s3.js",
    "src/output/a.ts must not import binding/load",
    "src/prompt/a.ts must not import src/output/x",
    "src/utils has no place in LAYERS",
  ]);
});
