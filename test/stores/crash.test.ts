import { spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import { expect, test } from "vitest";
import { Conversation, fileStore } from "../../src";
import { scriptedEngine } from "../../src/testing";
import { temporaryFolder } from "../support/engines";
import { root } from "../support/processes";
import { seeded } from "../support/random";
import { filesUnder } from "../support/remains";

const engine = scriptedEngine([]);

/** Appends and saves for ever, printing the length of the history after each. */
const writer = (folder) => `const { Conversation, fileStore } = require("kvchat");
  const { writeSync } = require("node:fs");
  (async () => {
    const chat = await Conversation.open(require("kvchat/testing").scriptedEngine([]), { store: fileStore(${JSON.stringify(folder)}), id: "c1" });
    for (;;) {
      await chat.append({ role: "user", content: chat.messages.length + "-".repeat(9000) });
      writeSync(1, "appended " + chat.messages.length + "\\n");
      await chat.save(${JSON.stringify(join(folder, "chat.kvchat"))});
      writeSync(1, "saved " + chat.messages.length + "\\n");
    }
  })().catch((error) => console.log(error.code, error.message))`;

const lastCount = (output, what) => Number([...output.matchAll(new RegExp(`${what} (\\d+)`, "g"))].at(-1)?.[1] ?? 0);

async function expectNothingLost(folder, output) {
  const { messages } = await Conversation.open(engine, { store: fileStore(folder), id: "c1" });
  expect(messages.length).toBeGreaterThanOrEqual(lastCount(output, "appended"));
  expect(messages.every(({ content }, index) => content === index + "-".repeat(9000))).toBe(true);
  const saved = lastCount(output, "saved");
  if (saved > 0)
    expect((await Conversation.restore(engine, join(folder, "chat.kvchat"))).messages.length).toBeGreaterThanOrEqual(
      saved,
    );
}

test("200 kills at random moments lose no acknowledged turn or snapshot", async () => {
  const random = seeded(1);
  for (let round = 0; round < 10; round++) {
    const folder = temporaryFolder();
    await Conversation.create(engine, { store: fileStore(folder), id: "c1" });
    let output = "";
    for (let kill = 0; kill < 20; kill++) {
      const child = spawn(process.execPath, ["-e", writer(folder)], { cwd: root });
      child.stdout.on("data", (chunk) => {
        output += chunk;
      });
      await once(child.stdout, "data");
      await setTimeout(random() * 15);
      child.kill("SIGKILL");
      expect(await once(child, "close")).toEqual([null, "SIGKILL"]);
      await expectNothingLost(folder, output);
    }
  }
});

test.runIf(process.platform !== "win32").each([30, 36, 47])(
  "when writes fail at %i KiB, as on a full disk, the error is clear and nothing is lost",
  async (limit) => {
    const folder = temporaryFolder();
    const location = { store: fileStore(folder), id: "c1" };
    await Conversation.create(engine, location);
    // A file size limit cuts a write short and then fails it, just as a full disk does.
    const args = ["-c", `ulimit -f ${limit}; exec "$0" -e "$1"`, process.execPath, writer(folder)];
    const { stdout } = spawnSync("bash", args, { cwd: root, encoding: "utf8" });
    expect(stdout).toMatch(/STORE_FAILED .*EFBIG/);
    await expectNothingLost(folder, stdout);
    expect(readdirSync(folder, { recursive: true }).join()).not.toContain("incomplete");
    const chat = await Conversation.open(engine, location);
    await chat.append({ role: "user", content: "room again" });
    expect((await Conversation.open(engine, location)).messages).toHaveLength(lastCount(stdout, "appended") + 1);
  },
);

test.each([
  ["file", (folder) => require("kvchat").fileStore(folder)],
  ["SQLite", (folder) => require("kvchat/sqlite").sqliteStore(new (require("better-sqlite3"))(`${folder}/db`))],
])(
  "40 kills while a log in the %s store is rewritten leave the old one or the new, and delete leaves nothing",
  async (_name, storeIn) => {
    const [folder, random] = [temporaryFolder(), seeded(1)];
    const location = { store: storeIn(folder), id: "c1" };
    const numbered = (n) => ({ role: "user", content: `${n} SECRET${"-".repeat(9000)}` });
    await (await Conversation.create(engine, { ...location, system: "s" })).append([0, 1, 2].map(numbered));
    const script = `const kvchat = require("kvchat"); (async () => {
    const chat = await kvchat.Conversation.open(require("kvchat/testing").scriptedEngine([]), { store: (${storeIn})(${JSON.stringify(folder)}), id: "c1" });
    for (;;) {
      if (chat.messages.length === 3) await chat.append((${numbered})(Number.parseInt(chat.messages[2].content) + 1));
      await chat.erase(chat.messages[0].id);
      require("node:fs").writeSync(1, "first " + Number.parseInt(chat.messages[0].content) + "\\n");
    } })()`;
    for (let kill = 0; kill < 40; kill++) {
      const child = spawn(process.execPath, ["-e", script], { cwd: root });
      const output = text(
        child.stdout.compose(async function* (chunks) {
          for await (const chunk of chunks) {
            setTimeout(random() * 15).then(() => child.kill("SIGKILL"));
            yield chunk;
          }
        }),
      );
      expect(await once(child, "close")).toEqual([null, "SIGKILL"]);
      const { system, messages } = await Conversation.open(engine, location);
      const [first, ...rest] = messages.map(({ content }) => Number.parseInt(content, 10));
      expect([system, first - lastCount(await output, "first"), rest.slice(0, 2)]).toEqual([
        "s",
        expect.toBeOneOf([0, 1]),
        [first + 1, first + 2],
      ]);
    }
    await Conversation.delete(engine, location);
    expect(filesUnder(folder).filter((path) => readFileSync(path).includes("SECRET"))).toEqual([]);
  },
);
