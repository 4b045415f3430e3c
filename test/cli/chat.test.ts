import { spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { beforeEach, expect, onTestFinished, test, vi } from "vitest";
import { Conversation, loadEngine, toOpenAIMessages } from "../../src";
import { printable } from "../../src/cli/terminal";
import { scriptedEngine } from "../../src/testing";
import { temporaryFolder } from "../support/engines";
import { noise, randomProjector } from "../support/pictures";
import { cli, runNode } from "../support/processes";
import { randomModel } from "../support/random-model";
import { REAL_MODEL } from "../support/real-model";

const tiny = async () => [cli, "chat", "--model", await randomModel({ wholeWords: true }), "--temperature", "0"];
const chat = async (input, ...flags) => runNode([...(await tiny()), "--max-tokens", "4", ...flags], { input });
const counts = (stderr) =>
  Array.from(stderr.matchAll(/(\d+) tokens reused, (\d+) evaluated ·/g), (match) => match.slice(1).map(Number));

let home: string;
beforeEach(() => {
  home = temporaryFolder();
  vi.stubEnv("KVCHAT_HOME", home);
});

test("a piped chat with the real model recalls, and shows what was reused", async () => {
  const input = "My cat is called Biscuit.\nWhat is my cat called?\n";
  const { stdout, stderr, status } = await runNode(
    [cli, "chat", "--model", REAL_MODEL, "--temperature", "0", "--max-tokens", "30"],
    { input },
  );
  expect(status).toBe(0);
  expect(stdout.trim().split("\n").at(-1)).toContain("Biscuit");
  expect(stderr).toMatch(/first token in \d+ ms · [\d.]+ tokens\/s · window \d+\/8192/);
  expect(counts(stderr)[1]).toEqual([expect.toSatisfy((n) => n > 40), expect.toSatisfy((n) => n < 20)]);
});

test("a BOM, CRLF and blank lines change nothing", async () => {
  expect((await chat("\uFEFFone\r\n\r\n  \r\ntwo")).stdout).toBe((await chat("one\ntwo\n")).stdout);
});

test("commands edit, retry, undo, clear and leave", async () => {
  const { stdout, stderr } = await chat(
    "one\ntwo\n/edit three\n/RETRY\n/stats\n/undo\nthree\n/clear\none\n/exit\nunread\n",
  );
  const [one, , edited, retried, resent, again, end] = stdout.split("\n");
  expect([retried, resent, again, end]).toEqual([edited, edited, one, ""]);
  expect(stderr).toContain("4 messages on this branch, of 3");
});

test("/image attaches a file to the next message", async () => {
  writeFileSync(join(home, "a b.png"), noise(1));
  const input = `/image ${join(home, "gone.png")}\n/image "${join(home, "a b.png")}"\none\ntwo\n`;
  const { stderr } = await chat(input, "--projector", await randomProjector("gemma3"));
  expect(stderr).toMatch(/Cannot read .*gone.png.*Attached 96x64/s);
  expect(counts(stderr)[1][0]).toBeGreaterThan(counts((await chat("one\ntwo\n")).stderr)[1][0] + 16);
  expect((await chat(input)).stderr).toContain("takes only text");
});

test("an error is reported, and the chat goes on", async () => {
  const { stdout, stderr, status } = await chat(
    `/nope\n${"word ".repeat(200)}\n/etc/hosts is a file\n`,
    "--context-size",
    "128",
  );
  expect(stderr).toMatch(/Unknown command \/nope.*window of 128/s);
  expect([stdout.trim().split("\n").length, status]).toEqual([1, 1]);
});

test("--window chooses the policy, and the line tells what left", async () => {
  const { stderr } = await chat(
    `the zebra\n${"and so on and so on\n".repeat(20)}zebra\n`,
    "--context-size",
    "256",
    "--window",
    "recall",
  );
  expect(stderr).toMatch(/messages left it.*2 recalled/s);
});

test("a past chat is listed, and resumes warm", async () => {
  await chat("/stats\n");
  await chat("first words\n", "--no-history");
  expect((await runNode([cli, "chat", "--list"])).stdout).toBe("No past chats\n");
  const whole = await chat("first words\nand more\n", "--no-history");
  await chat("first words\n");
  const [, id] = /^(\w+) .* first words\n$/.exec((await runNode([cli, "chat", "--list"])).stdout);
  const resumed = await chat("and more\n", "--resume", id);
  expect(resumed.stdout).toBe(`${whole.stdout.split("\n")[1]}\n`);
  expect(counts(resumed.stderr)[0][0]).toBeGreaterThan(12);
  expect((await chat("", "--resume")).stderr).toContain("4 messages");
});

test("/save, /load and inspect handle snapshots and plain messages", async () => {
  const [snapshot, plain] = [join(home, "my chat.kvchat"), join(home, "chat.JSON")];
  const { stdout } = await chat(`one\n/save "${snapshot}"\n/save ${plain}\ntwo\n`, "--system", "be brief");
  for (const file of [snapshot, plain]) {
    expect((await chat(`/load ${file}\ntwo\n`, "--no-history")).stdout).toBe(`${stdout.split("\n")[1]}\n`);
    expect((await runNode([cli, "inspect", file, "--json"])).stdout).toBe(readFileSync(plain, "utf8"));
  }
  expect((await runNode([cli, "inspect", snapshot])).stdout).toMatch(
    /KV state +\d+ tokens.*system +be brief\nuser +one/s,
  );
  writeFileSync(plain, Buffer.from("\uFEFF[]", "utf16le"));
  expect(await runNode([cli, "inspect", plain])).toMatchObject({ status: 1, stderr: expect.stringContaining("UTF-8") });
});

test("/load and inspect read an edited conversation's JSON as fromJSON does", async () => {
  const edited = new Conversation(scriptedEngine(["Gone", "Here"]), { system: "be brief" });
  await edited.send("Lose it");
  await edited.edit(edited.messages[0].id, "Find it");
  const [path, again] = [join(home, "whole.json"), join(home, "again.json")];
  writeFileSync(path, JSON.stringify(edited));
  expect((await runNode([cli, "inspect", path])).stdout).toMatch(
    /Branches +2\nMessages +3\n\nsystem +be brief\nuser +Find it\nassistant +Here\n$/,
  );
  expect((await chat(`/load ${path}\n/stats\n/save ${again}\n`, "--no-history")).stderr).toContain(
    "on this branch, of 2",
  );
  expect(JSON.parse(readFileSync(again, "utf8"))).toEqual(toOpenAIMessages(edited));
});

test("doctor describes the build, and an absent GPU says how to get it", async () => {
  const { stdout } = await runNode([cli, "doctor"]);
  expect(stdout).toMatch(/Binary .*kvchat.*\.node\nCPU variant .*Threads +\d+\nDevice /s);
  if (!stdout.includes("Vulkan")) {
    await expect(loadEngine(await randomModel(), { gpu: "vulkan" })).rejects.toThrow("kvchat build --gpu vulkan");
  }
  const missing = await runNode([cli, "doctor"], { env: { KVCHAT_ADDON: join(home, "none.node") } });
  expect(missing).toMatchObject({ status: 1, stderr: expect.stringContaining("npx kvchat build") });
});

test.each([
  [["serve", "--model", "m", "--host", "0.0.0.0"], /needs API keys/],
  [["serve", "--model", "m", "--window", "slide"], /"truncate" or "shift".* for --window/],
  [["chat", "--model", "m", "--resume"], /no past chat/],
  [["chat"], /--model/],
  [["chat", "--model", "none.gguf"], /does not exist/],
  [["chat", "--model", "m", "--temperature", "warm"], /a number for --temperature/],
  [["chat", "--modle", "m"], /Unknown option '--modle'/],
  [["talk"], /Unknown command/],
])("%j fails with one clear message", async (args, message) => {
  expect(await runNode([cli, ...args])).toMatchObject({ status: 1, stderr: expect.stringMatching(message) });
});

test("a reply cannot steer the terminal", () => {
  expect(printable("a\x1b[2J\x9b\r\n\tb")).toBe("a\uFFFD[2J\uFFFD\n\tb");
});

const hasTerminal = process.platform === "linux" && spawnSync("script", ["--version"]).status === 0;

test.runIf(hasTerminal)("on a terminal: editing, a paste, Ctrl-C and Ctrl-D", async () => {
  const command = [process.execPath, ...(await tiny()), "--context-size", "32000"].map((word) => `'${word}'`).join(" ");
  const child = spawn("script", ["-qec", command, "/dev/null"], { env: { ...process.env, TERM: "xterm" } });
  onTestFinished(() => child.kill());
  let screen = "";
  child.stdout.on("data", (chunk) => {
    screen += chunk;
  });
  const type = (keys, expected) => {
    screen = "";
    child.stdin.write(keys);
    return vi.waitFor(() => expect(screen).toMatch(expected), { timeout: 20_000 });
  };
  await type("", "> ");
  await type("discarded\x03", "> ");
  await type("\x1b[200~first line\rsecond line\x1b[201~", "second line");
  expect(screen).not.toContain("reused");
  await type("\r", /( [a-z]+){20}/);
  await type("\x03", /stopped.*> /s);
  await type("/undx\x7fo\r", 'Took back "first line second line"');
  child.stdin.write("\x04");
  expect(await once(child, "exit")).toEqual([0, null]);
});
