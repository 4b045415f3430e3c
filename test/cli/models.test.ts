import { existsSync, linkSync, mkdirSync, readdirSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { pullModel } from "../../src";
import { COMMIT, idOf, sendRange, serveHub } from "../support/hub";
import { cli, runNode } from "../support/processes";

const files = {
  "m-Q4_K_M.gguf": "4".repeat(100_000),
  "m-Q8_0-00001-of-00002.gguf": "8".repeat(100_000),
  "m-Q8_0-00002-of-00002.gguf": "9".repeat(100_000),
  "m-F16.gguf": "f".repeat(400_000),
  "mmproj-F16.gguf": "projector",
};

const models = (...args) => runNode([cli, "models", ...args]);
const listed = async () => (await models("list")).stdout.replace(/ +/g, " ").split("\n").filter(Boolean);

/** As Hugging Face's own client leaves a file. */
function fetchedByAnother(folder, commit, name) {
  const [blob, snapshot] = [join(folder, "blobs", idOf(files[name])), join(folder, "snapshots", commit)];
  for (const path of [join(folder, "blobs"), snapshot]) mkdirSync(path, { recursive: true });
  if (!existsSync(blob)) writeFileSync(blob, files[name]);
  (process.platform === "win32" ? linkSync : symlinkSync)(blob, join(snapshot, name));
  return join(snapshot, name);
}

test("pull, list and rm, which takes one quant and then the rest", async () => {
  const hub = await serveHub(files);
  expect((await models("list")).stderr).toContain("no models");
  const { stdout } = await models("pull", "hf:me/model", "hf:me/model:q8_0");
  const [small, large] = stdout.trim().split("\n");
  expect([small, large]).toEqual([
    expect.stringMatching(/Q4_K_M\.gguf$/),
    expect.stringMatching(/00001-of-00002\.gguf$/),
  ]);
  expect(await listed()).toEqual(["hf:me/model:Q4_K_M 0.1 MB", "hf:me/model:Q8_0 0.2 MB"]);

  for (const wrong of [["hf:me/model:Q4"], ["hf:me/model:Q8_0", "me/model"], ["hf:me/.."], []])
    expect((await models("rm", ...wrong)).status).toBe(1);
  expect((await models("rm", "hf:me/model:q8_0")).stdout).toBe("Removed hf:me/model:Q8_0, 0.2 MB\n");
  expect(readdirSync(join(hub.cache, "models--me--model/blobs")).sort()).toEqual(
    [idOf(files["m-Q4_K_M.gguf"]), idOf("projector")].sort(),
  );
  await models("rm", "hf:me/model");
  expect(readdirSync(hub.cache)).toEqual([]);
});

test("rm leaves whatever another tool fetched or has come to use", async () => {
  const hub = await serveHub(files);
  const folder = join(hub.cache, "models--me--model");
  const other = "d".repeat(40);
  const before = [
    fetchedByAnother(folder, COMMIT, "m-F16.gguf"),
    fetchedByAnother(folder, other, "m-Q8_0-00001-of-00002.gguf"),
  ];
  await models("pull", "hf:me/model:F16", "hf:me/model:Q8_0", "hf:me/model:Q4_K_M");
  const theirs = [...before, fetchedByAnother(folder, other, "m-Q4_K_M.gguf")];
  expect(await listed()).toContain("hf:me/model:F16 0.4 MB fetched by another tool");
  expect(await models("rm", "hf:me/model:F16")).toMatchObject({
    status: 1,
    stderr: expect.stringMatching(/no record/),
  });
  expect(await models("rm", "hf:me/model")).toMatchObject({
    status: 0,
    stderr: expect.stringMatching(/Left hf:me\/model:F16/),
  });
  expect(theirs.map((path) => readFileSync(path).length)).toEqual([400_000, 100_000, 100_000]);
  expect(existsSync(join(folder, "blobs", idOf(files["m-Q8_0-00002-of-00002.gguf"])))).toBe(false);
  expect(readFileSync(join(folder, "refs/main"), "utf8")).toBe(COMMIT);
});

test("an unfinished download is listed, and can be removed", async () => {
  const hub = await serveHub(files);
  const stop = new AbortController();
  hub.send = (...exchange) => sendRange(...exchange, 300_000, () => {});
  const onProgress = ({ fraction }) => fraction >= 0.75 && stop.abort();
  await expect(pullModel("hf:me/model:F16", { signal: stop.signal, onProgress })).rejects.toThrow(/abort/i);
  expect(await listed()).toEqual(["hf:me/model:F16 0.3 MB unfinished"]);
  await models("rm", "hf:me/model:F16");
  expect(readdirSync(hub.cache)).toEqual([]);
});

test("after the repository moves on, pull fetches only what changed, and the other quants still open offline", async () => {
  const changing = { ...files };
  const hub = await serveHub(changing);
  await models("pull", "hf:me/model:Q4_K_M", "hf:me/model:F16");
  Object.assign(hub, { commit: "e".repeat(40), requests: [] });
  changing["m-F16.gguf"] = "newer";
  await models("pull", "hf:me/model:F16");
  expect(hub.requests.filter(({ pathname }) => pathname.endsWith(".gguf"))).toHaveLength(1);
  hub.stop();
  expect(readFileSync(await pullModel("hf:me/model:F16"), "utf8")).toBe("newer");
  expect(readFileSync(await pullModel("hf:me/model:Q4_K_M"))).toHaveLength(100_000);
  await models("rm", "hf:me/model");
  expect(readdirSync(hub.cache)).toEqual([]);
});
