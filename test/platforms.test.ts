import { execFileSync } from "node:child_process";
import { closeSync, existsSync, mkdirSync, openSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { expect, test } from "vitest";
import { Conversation, fileStore } from "../src";
import { platformName } from "../src/llama/devices";
import { scriptedEngine } from "../src/testing";
import { temporaryFolder } from "./support/engines";
import { cli, root, runNode } from "./support/processes";

test.runIf(existsSync(join(root, ".git")))("a checkout that asks for CRLF, as on Windows, has the same patches", () => {
  const folder = temporaryFolder();
  const names = readdirSync(join(root, "vendor/patches")).map((name) => `vendor/patches/${name}`);
  execFileSync("git", ["-c", "core.autocrlf=true", "checkout-index", `--prefix=${folder}/`, ...names], { cwd: root });
  for (const name of names) expect(readFileSync(join(folder, name), "utf8")).not.toContain("\r");
});

test("a snapshot and a log are replaced though a reader has them open for a while", async () => {
  const folder = join(temporaryFolder(), "Ünï cöde 語");
  const engine = scriptedEngine([]);
  const location = { store: fileStore(folder), id: 'CON: a/b\\c?"' };
  const [chat, snapshot] = [await Conversation.create(engine, location), join(folder, "chat.kvchat")];
  await chat.append({ role: "user", content: "secret" });
  await chat.save(snapshot);
  const log = readdirSync(folder, { recursive: true }).find((name) => name.endsWith(".jsonl"));
  for (const [path, replace] of [
    [join(folder, log), () => chat.clear()],
    [snapshot, () => chat.save(snapshot)],
  ]) {
    const reader = openSync(path);
    await Promise.all([replace(), setTimeout(200).then(() => closeSync(reader))]);
    expect(readFileSync(path, "utf8")).not.toContain("secret");
  }
  expect((await Conversation.open(engine, location)).messages).toEqual([]);
});

test.each([
  [
    "does not load",
    JSON.parse(readFileSync(join(root, "package.json"), "utf8")).version,
    /cuda: It does not load \(.+\)\. It needs NVIDIA/,
  ],
  ["is of another version", "0.0.1", /cuda: kvchat-cuda-\S+ is of another version/],
])("doctor says so when a GPU package %s", async (_name, version, reason) => {
  const modules = temporaryFolder();
  const folder = join(modules, `kvchat-cuda-${platformName()}`);
  mkdirSync(folder);
  writeFileSync(join(folder, "package.json"), JSON.stringify({ version }));
  writeFileSync(join(folder, process.platform === "win32" ? "ggml-cuda.dll" : "libggml-cuda.so"), "no library");
  const { stdout, status } = await runNode([cli, "doctor"], { env: { NODE_PATH: modules } });
  expect([status, stdout]).toEqual([0, expect.stringMatching(reason)]);
  expect(stdout).toMatch(/Device +CPU/);
});
