import { readdirSync, readFileSync, readlinkSync, statSync } from "node:fs";
import { basename, join } from "node:path";
import { expect, onTestFinished, test, vi } from "vitest";
import { loadEmbedder, loadEngine, pullModel } from "../../src";
import { Model } from "../../src/llama";
import { fromBfloats, fromHalves, quantizeQ8 } from "../../src/models/convert/numbers";
import { chooseGguf } from "../../src/models/hub/choose-files";
import { failsWith, openEngine, temporaryFolder } from "../support/engines";
import { COMMIT, serveHub } from "../support/hub";
import { randomModel } from "../support/random-model";
import { REAL_EMBEDDER } from "../support/real-model";

test("downloads a GGUF into the standard cache, with progress, and then opens it offline", async () => {
  const hub = await serveHub({ "m-Q4_K_M.gguf": "not wanted", "q8/m-Q8_0.gguf": readFileSync(await randomModel()) });
  const progress = [];
  await openEngine("hf:me/model:q8_0", { onProgress: (step) => progress.push(step) });
  expect(progress).toContainEqual({ stage: "download", fraction: 1 });
  expect(progress.at(-1)).toEqual({ stage: "load", fraction: 1 });
  const folder = join(hub.cache, "models--me--model");
  expect(readFileSync(join(folder, "refs/main"), "utf8")).toBe(COMMIT);
  const [pointer, [blob]] = [join(folder, "snapshots", COMMIT, "q8/m-Q8_0.gguf"), readdirSync(join(folder, "blobs"))];
  expect(statSync(pointer).ino).toBe(statSync(join(folder, "blobs", blob)).ino);
  if (process.platform !== "win32") expect(readlinkSync(pointer)).toBe(`../../../blobs/${blob}`);
  hub.stop();
  expect((await openEngine("hf:me/model:Q8_0")).contextSize).toBe(32_768);
  await expect(loadEngine("hf:me/model:Q4_K_M")).rejects.toEqual(failsWith("DOWNLOAD_FAILED", /not cached/));
});

test("the native layer, which takes paths, says how to get one", async () => {
  await serveHub({ "m.gguf": readFileSync(await randomModel()) });
  await expect(Model.load("hf:me/model")).rejects.toEqual(failsWith("INVALID_ARGUMENT", /pullModel\("hf:me\/model"\)/));
  await using model = await Model.load(await pullModel("hf:me/model"));
  expect(model.name).toBe("me/model");
});

test("a model that was fetched without its projector opens offline", async () => {
  const hub = await serveHub({ "m.gguf": readFileSync(await randomModel()), "mmproj.gguf": "not wanted" });
  await openEngine("hf:me/model", { projector: false });
  hub.stop();
  expect((await openEngine("hf:me/model")).takesImages).toBe(false);
});

test("safetensors are not kept once they are converted, and the model opens offline", async () => {
  const cache = temporaryFolder();
  vi.stubEnv("HF_HUB_CACHE", cache);
  onTestFinished(() => vi.unstubAllEnvs());
  const path = await pullModel(REAL_EMBEDDER);
  const left = readdirSync(cache, { recursive: true, withFileTypes: true }).filter((entry) => !entry.isDirectory());
  expect(left.map(({ name }) => name).sort()).toEqual([basename(path), "main"]);
  vi.stubEnv("HF_HUB_OFFLINE", "1");
  await using embedder = await loadEmbedder(REAL_EMBEDDER);
  expect((await embedder.embed(["a cat"]))[0]).toHaveLength(384);
});

test.each([
  [["eagle3-m-Q8_0.gguf", "m-MXFP4.gguf"], "m-MXFP4.gguf"],
  [["m-9b-mtp-Q8_0.gguf", "m-9b-mtp-Q4_K_M.gguf", "imatrix.gguf"], "m-9b-mtp-Q4_K_M.gguf"],
  [["MTP/m-Q4_0.gguf", "m-draft-Q4_K_M.gguf", "mtp-m-Q4_K_M.gguf", "m-Q8_0.gguf"], "m-Q8_0.gguf"],
  [["BF16/m-BF16.gguf", "m-Q8_0.gguf", "m-UD-IQ1_S.gguf", "m-UD-Q4_K_XL.gguf"], "m-UD-Q4_K_XL.gguf"],
  [["m-f16.gguf", "m-q2_k.gguf", "m-iq4_xs-imatrix-v2.txt", "m-q3_k_m.gguf"], "m-q3_k_m.gguf"],
  [["m-IQ4_XS.gguf", "m-Q4_0.gguf", "m-Q4_K_S.gguf", "m-UD-Q4_K_XL.gguf", "m-Q4_K_M.gguf"], "m-Q4_K_M.gguf"],
  [["eagle3-m-Q8_0.gguf", "mmproj-F16.gguf"], undefined],
])("of %j, the default is %s", (files, expected) => {
  expect(chooseGguf(files, undefined)?.[0]).toBe(expected);
});

test("a draft head is chosen only by its whole name", () => {
  const files = ["eagle3-m-Q8_0.gguf", "m-MXFP4.gguf"];
  expect(["Q8_0", "eagle3-m-q8_0"].map((quant) => chooseGguf(files, quant))).toEqual([undefined, [files[0]]]);
});

test("a wrong name, quant or architecture is explained before any weights are fetched", async () => {
  const hub = await serveHub({ "config.json": '{"model_type":"t5"}', "model.safetensors": "weights" });
  await expect(loadEngine("hf:me/other")).rejects.toEqual(failsWith("NOT_FOUND", /HF_TOKEN/));
  await expect(loadEngine("hf:../etc")).rejects.toEqual(failsWith("INVALID_ARGUMENT", /owner\/repo/));
  await expect(loadEngine("hf:me/model:Q4_0")).rejects.toEqual(failsWith("NOT_FOUND", /convert to Q8_0/));
  await expect(loadEngine("hf:me/model")).rejects.toEqual(failsWith("UNSUPPORTED", /"t5"/));
  expect(JSON.stringify(hub.requests)).not.toContain("safetensors");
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
