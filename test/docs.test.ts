import {
  existsSync,
  linkSync,
  mkdirSync,
  mkdtempSync,
  readdirSync,
  readFileSync,
  rmSync,
  writeFileSync,
} from "node:fs";
import { dirname, join } from "node:path";
import { CreateBucketCommand, S3Client } from "@aws-sdk/client-s3";
import { expect, onTestFinished, test } from "vitest";
import { memoryStore } from "../src";
import { startServer } from "../src/server/server";
import { tinyEngine } from "./support/engines";
import { noise, randomProjector, visionModel } from "./support/pictures";
import { root, runNode } from "./support/processes";
import { randomModel } from "./support/random-model";
import { s3Settings, uniqueName } from "./support/services";
import { templateNamed } from "./support/templates";

const DATABASES = "docs/databases.md";
const pages = ["README.md", ...readdirSync(join(root, "docs")).map((name) => `docs/${name}`)].filter((name) =>
  name.endsWith(".md"),
);
const read = (page) => readFileSync(join(root, page), "utf8");
const examplesOf = (page) => Array.from(read(page).matchAll(/^```js\n(.*?)^```/gms), ([, code]) => code).join("\n");

/** Within the project, so that "kvchat" and the drivers resolve. */
async function workFolder() {
  mkdirSync(join(root, ".cache"), { recursive: true });
  const folder = mkdtempSync(join(root, ".cache/docs-"));
  onTestFinished(() => rmSync(folder, { recursive: true }));
  linkSync(await randomModel({ template: templateNamed("Qwen-Qwen2.5-7B-Instruct") }), join(folder, "model.gguf"));
  linkSync(await randomModel(visionModel("gemma3")), join(folder, "vision.gguf"));
  linkSync(await randomProjector("gemma3"), join(folder, "mmproj.gguf"));
  writeFileSync(join(folder, "photo.png"), noise(1));
  return folder;
}

async function expectToRun(page, env) {
  const cwd = await workFolder();
  writeFileSync(join(cwd, "page.mjs"), examplesOf(page));
  expect(await runNode(["--no-warnings", "page.mjs"], { cwd, env })).toMatchObject({ status: 0, stderr: "" });
}

test.each(pages.filter((page) => page !== DATABASES && examplesOf(page)))("the examples in %s run", async (page) => {
  const options = { host: "127.0.0.1", port: 0, apiKeys: [], modelName: "my-model", store: memoryStore() };
  const server = await startServer(await tinyEngine(), options);
  onTestFinished(server.drain);
  await expectToRun(page, {
    OPENAI_BASE_URL: `${server.url}/v1`,
    OPENAI_API_KEY: "none",
    ANTHROPIC_BASE_URL: server.url,
    ANTHROPIC_API_KEY: "none",
  });
});

const { KVCHAT_TEST_POSTGRES: postgres, KVCHAT_TEST_REDIS: redis, KVCHAT_TEST_S3: s3 } = process.env;

test.runIf(postgres && redis && s3)(`the examples in ${DATABASES} run`, async () => {
  const bucket = uniqueName();
  await new S3Client(s3Settings).send(new CreateBucketCommand({ Bucket: bucket }));
  await expectToRun(DATABASES, {
    DATABASE_URL: postgres,
    REDIS_URL: redis,
    BUCKET: bucket,
    AWS_ENDPOINT_URL: s3,
    AWS_REGION: s3Settings.region,
    AWS_ACCESS_KEY_ID: s3Settings.credentials.accessKeyId,
    AWS_SECRET_ACCESS_KEY: s3Settings.credentials.secretAccessKey,
    AWS_EC2_METADATA_DISABLED: "true",
  });
});

test("the support bot is warm after a restart, for the same user alone", async () => {
  const cwd = await workFolder();
  const ask = async (input) => {
    const { stdout } = await runNode([join(root, "examples/support-bot.mjs"), "model.gguf"], { cwd, input });
    return Array.from(stdout.matchAll(/^\((\d+) of (\d+) tokens cached\)$/gm), ([, cached, all]) => ({
      cached: +cached,
      all: +all,
    }));
  };
  const [first] = await ask("u42: Where is order 1182?\n");
  const [again, other] = await ask("u42: And now?\nu7: Where is order 1182?\n");
  expect(first.cached).toBe(0);
  expect(again.all - again.cached).toBeLessThan(30);
  expect(other.cached).toBeGreaterThan(100);
  expect(other.all - other.cached).toBeGreaterThan(10);
});

test("the files that the architecture page names exist", () => {
  const named = read("docs/architecture.md").match(/(?<=`)[\w/-]+\.ts(?=`)/g);
  expect(named.length).toBeGreaterThan(20);
  expect(named.filter((path) => ![".", "src"].some((folder) => existsSync(join(root, folder, path))))).toEqual([]);
});

test.each(pages)("the links in %s lead somewhere", (page) => {
  const isBroken = ([, path, anchor]) => {
    const target = path ? join(dirname(page), path) : page;
    if (!existsSync(join(root, target))) return true;
    const slugs = read(target)
      .match(/^#+ .*/gm)
      ?.map((heading) =>
        heading
          .toLowerCase()
          .replace(/^#+ |[^\w -]/g, "")
          .replaceAll(" ", "-"),
      );
    return anchor !== undefined && !slugs.includes(anchor);
  };
  expect(
    [...read(page).matchAll(/\]\((?!https:)([^)#]*)(?:#([^)]*))?\)/g)].filter(isBroken).map(([link]) => link),
  ).toEqual([]);
});
