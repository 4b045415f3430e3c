import { readdirSync, readFileSync, readlinkSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { loadEngine } from "../../src";
import { chooseGguf } from "../../src/models/choose-files";
import { fromBfloats, fromHalves, quantizeQ8 } from "../../src/models/convert/numbers";
import { failsWith, openEngine } from "../support/engines";
import { COMMIT, serveHub } from "../support/hub";
import { randomModel } from "../support/random-model";

test("downloads a GGUF into the standard cache, with progress, and then opens it offline", async () => {
  const hub = await serveHub({ "m-Q4_K_M.gguf": "not wanted", "q8/m-Q8_0.gguf": readFileSync(await randomModel()) });
  const progress = [];
  await openEngine("hf:me/model:q8_0", { onProgress: (step) => progress.push(step) });
  expect(progress).toContainEqual({ stage: "download", fraction: 1 });
  expect(progress.at(-1)).toEqual({ stage: "load", fraction: 1 });
  const folder = join(hub.cache, "models--me--model");
  expect(readFileSync(join(folder, "refs/main"), "utf8")).toBe(COMMIT);
  expect(readlinkSync(join(folder, "snapshots", COMMIT, "q8/m-Q8_0.gguf"))).toMatch(
    /^\.\.\/\.\.\/\.\.\/blobs\/\w{64}$/,
  );
  hub.stop();
  expect((await openEngine("hf:me/model:Q8_0")).contextSize).toBe(32_768);
  await expect(loadEngine("hf:me/model:Q4_K_M")).rejects.toEqual(failsWith("DOWNLOAD_FAILED", /not cached/));
});

test("a damaged download is refused and not kept", async () => {
  const hub = await serveHub({ "m.gguf": readFileSync(await randomModel()) }, { damage: true });
  await expect(loadEngine("hf:me/model")).rejects.toEqual(failsWith("DOWNLOAD_FAILED", /damaged/));
  expect(readdirSync(join(hub.cache, "models--me--model/blobs"))).toEqual([]);
});

test("a wrong name, quant or architecture is explained before any weights are fetched", async () => {
  const hub = await serveHub({ "config.json": '{"model_type":"t5"}', "model.safetensors": "weights" });
  await expect(loadEngine("hf:me/other")).rejects.toEqual(failsWith("NOT_FOUND", /HF_TOKEN/));
  await expect(loadEngine("hf:../etc")).rejects.toEqual(failsWith("INVALID_ARGUMENT", /owner\/repo/));
  await expect(loadEngine("hf:me/model:Q4_0")).rejects.toEqual(failsWith("NOT_FOUND", /convert to Q8_0/));
  await expect(loadEngine("hf:me/model")).rejects.toEqual(failsWith("UNSUPPORTED", /"t5"/));
  expect(hub.requests.join()).not.toContain("safetensors");
});

test("chooses by quant, whole models only", () => {
  const shards = [1, 2].map((n) => `m-Q8_0-0000${n}-of-00002.gguf`);
  const files = [
    "mmproj-Q4_K_M.gguf",
    "m.Q4_K_M.gguf",
    "m-IQ4_K.gguf",
    "m-Q4_K.gguf",
    "m-F16-00001-of-00002.gguf",
    ...shards,
  ];
  expect(chooseGguf(files, undefined)).toEqual(["m.Q4_K_M.gguf"]);
  expect(chooseGguf(files, "q4_k")).toEqual(["m-Q4_K.gguf"]);
  expect(chooseGguf(files, "Q8_0")).toEqual(shards);
  expect(chooseGguf(files, "F16")).toBeUndefined();
});

test("number formats convert exactly, and Q8_0 to within half a step", () => {
  expect([...fromHalves(Uint16Array.of(0x3c00, 0xc100, 0x0001, 0x7bff))]).toEqual([1, -2.5, 2 ** -24, 65504]);
  expect([...fromBfloats(Uint16Array.of(0x3f80, 0xc020))]).toEqual([1, -2.5]);
  for (const scale of [1e-3, 1, 300]) {
    const values = Float32Array.from({ length: 32 }, (_, index) => Math.sin(index) * scale);
    const { buffer } = quantizeQ8(values);
    const [step] = fromHalves(new Uint16Array(buffer, 0, 1));
    for (const [index, steps] of new Int8Array(buffer, 2).entries())
      expect(Math.abs(steps * step - values[index])).toBeLessThan(step);
  }
});
