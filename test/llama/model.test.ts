import { spawnSync } from "node:child_process";
import { mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { GGUFValueType } from "@huggingface/gguf";
import { expect, test } from "vitest";
import { Conversation, loadEngine } from "../../src";
import { Model } from "../../src/llama";
import { cgroupCpuQuota } from "../../src/llama/threads";
import { count, real, writeGguf } from "../../src/models/convert/gguf-writer";
import { failsWith, openEngine, short, temporaryFolder, tinyEngine } from "../support/engines";
import { root, runScript } from "../support/processes";
import { describeRandomModel, randomModel } from "../support/random-model";

test("reports metadata, progress and its log", async () => {
  const [fractions, lines] = [[], []];
  const model = await Model.load(await randomModel(), {
    onProgress: (f) => fractions.push(f),
    logger: (l) => lines.push(l),
  });
  expect(model.info).toMatchObject({ trainedContextSize: 32_768, metadata: { "general.architecture": "llama" } });
  expect(fractions.at(-1)).toBe(1);
  await model.dispose();
  expect(lines.join("\n")).toMatch(/general\.architecture/);
});

test("loading can be cancelled", async () => {
  await expect(Model.load(await randomModel(), { signal: AbortSignal.abort() })).rejects.toEqual(failsWith("ABORTED"));
});

test("each kind of bad file is named", async () => {
  const folder = temporaryFolder();
  const good = readFileSync(await randomModel());
  const load = (bytes) => {
    writeFileSync(join(folder, "m.gguf"), bytes);
    return loadEngine(join(folder, "m.gguf"));
  };
  await expect(loadEngine(join(folder, "none.gguf"))).rejects.toEqual(
    failsWith("NOT_FOUND", /none\.gguf does not exist/),
  );
  await expect(loadEngine(folder)).rejects.toEqual(failsWith("INVALID_MODEL", /folder/));
  await expect(load("")).rejects.toEqual(failsWith("INVALID_MODEL", /empty/));
  await expect(load("<html>")).rejects.toEqual(failsWith("INVALID_MODEL", /not a GGUF/));
  await expect(load("version https://git-lfs.github.com/spec/v1")).rejects.toEqual(failsWith("INVALID_MODEL", /LFS/));
  for (const length of [6, 30, 5000, good.length - 100]) {
    await expect(load(good.subarray(0, length))).rejects.toEqual(failsWith("INVALID_MODEL", /is truncated/));
  }
  const encoder = await randomModel({ architecture: "bert", vocabulary: "bert-bge" });
  await expect(loadEngine(encoder)).rejects.toEqual(failsWith("INVALID_MODEL", /not a chat model/));
  await expect(loadEngine(await randomModel({ template: null }))).rejects.toEqual(
    failsWith("INVALID_MODEL", /chatTemplate/),
  );
});

test.each([
  ["llama.block_count", 100_000],
  ["llama.expert_used_count", 3],
  ["llama.attention.head_count_kv", 0],
])("a file whose %s would trip an assertion is an error", async (key, value) => {
  const path = await randomModel({ metadata: { [key]: count(value) } });
  await expect(loadEngine(path)).rejects.toMatchObject({ name: "KvchatError" });
});

test("a split model opens from any shard, and a missing shard is named", async () => {
  const { metadata, tensors } = await describeRandomModel({});
  const folder = temporaryFolder();
  const paths = [1, 2].map((number) => join(folder, `m-0000${number}-of-00002.gguf`));
  for (const [index, part] of [tensors.slice(0, 5), tensors.slice(5)].entries()) {
    const split = {
      "split.no": { type: GGUFValueType.UINT16, value: index },
      "split.count": { type: GGUFValueType.UINT16, value: 2 },
      "split.tensors.count": { type: GGUFValueType.INT32, value: tensors.length },
    };
    await writeGguf(paths[index], { ...(index === 0 && metadata), ...split }, part);
  }
  const reply = async (engine) => (await new Conversation(await engine).send("hello", short)).text;
  expect(await reply(openEngine(paths[1]))).toBe(await reply(tinyEngine()));
  rmSync(paths[1]);
  await expect(loadEngine(paths[0])).rejects.toEqual(failsWith("NOT_FOUND", /00002-of-00002/));
});

test("llama.cpp is silent, and loads no library from the current directory", async () => {
  const folder = temporaryFolder();
  for (const name of ["cpu", "cpu-haswell", "cuda"]) writeFileSync(join(folder, `libggml-${name}.so`), "");
  const script = `process.chdir(${JSON.stringify(folder)});
    await new kvchat.Conversation(await kvchat.loadEngine(${JSON.stringify(await randomModel())})).send("hi", { maxTokens: 2 });`;
  expect(await runScript(script)).toEqual({ stdout: "", stderr: "", status: 0, signal: null });
  // With LD_DEBUG, glibc reports every library that it is asked for.
  expect((await runScript(script, { env: { LD_DEBUG: "files" } })).stderr).not.toContain("libggml-cuda");
});

test.each([
  ["no limit", { "proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "max 100000\n" }, Infinity],
  ["a container", { "proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "250000 100000\n" }, 2.5],
  ["a parent's limit", { "proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/cpu.max": "100000 100000\n" }, 1],
  [
    "version 1",
    {
      "proc/self/cgroup": "3:memory:/x\n2:cpu,cpuacct:/docker/1\n",
      "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000\n",
      "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    },
    3,
  ],
])("the CPU quota is read for %s", (_name, files, expected) => {
  const root = temporaryFolder();
  for (const [path, content] of Object.entries(files)) {
    mkdirSync(dirname(join(root, path)), { recursive: true });
    writeFileSync(join(root, path), content);
  }
  expect(cgroupCpuQuota(root)).toBe(expected);
});

test("a damaged model, template or pool size gets an error that names the cause", async () => {
  const metadata = { "llama.attention.layer_norm_rms_epsilon": real(-1e-9) };
  await expect(tinyEngine({}, { metadata })).rejects.toEqual(failsWith("INVALID_MODEL", /epsilon.*negative/));
  await expect(tinyEngine({ chatTemplate: "{% for %}" })).rejects.toEqual(
    failsWith("TEMPLATE_ERROR", /not valid Jinja/),
  );

  const bytes = readFileSync(await randomModel());
  const path = join(temporaryFolder(), "nan.gguf");
  writeFileSync(path, bytes.fill(0xff, bytes.length - 4096));
  const chat = new Conversation(await openEngine(path));
  await expect(chat.send("hi")).rejects.toEqual(failsWith("INVALID_MODEL", /NaN/));
});

test.runIf(process.platform === "linux").each([
  ["one that is asked for is OUT_OF_MEMORY", { poolSize: 4e6 }, /^OUT_OF_MEMORY .*poolSize/],
  ["the default one shrinks", { parallel: 32 }, /^32768\n/],
])("where the system refuses a large pool, %s", async (_name, options, expected) => {
  const script = `require("kvchat").loadEngine(process.argv[1], ${JSON.stringify({ ...options, threads: 1 })})
    .then(({ contextSize }) => console.log(contextSize), (error) => console.log(error.code, error.message))`;
  const path = await randomModel({ shape: { layers: 16, kvHeads: 2 } });
  const { stdout } = spawnSync(
    "bash",
    ["-c", 'ulimit -d 4000000; exec "$0" -e "$1" "$2"', process.execPath, script, path],
    { cwd: root },
  );
  expect(String(stdout)).toMatch(expected);
});
