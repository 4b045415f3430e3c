// `npm run check:agents` installs these programs. Their settings are those of docs/server.md, with all other traffic off.
import { execFile } from "node:child_process";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { expect, onTestFinished, test, vi } from "vitest";
import { Context } from "../../src/llama";
import { temporaryFolder } from "../support/engines";
import { root } from "../support/processes";
import { serve } from "../support/serve";
import { ANSWER, CITIES, callOf, expectWarm } from "../support/tool-loop";

const { KVCHAT_TEST_CODEX: codex, KVCHAT_TEST_OPENCODE: opencode } = process.env;

const settingsIn = (language, url) =>
  new RegExp(`\`\`\`${language}\n(.*?)\`\`\``, "s")
    .exec(readFileSync(join(root, "docs/server.md"), "utf8"))[1]
    .replace("http://127.0.0.1:8080", url);

/** Agents ask for titles meanwhile, so each reply is chosen by its prompt. */
async function setUp(callFor) {
  const { url, engine } = await serve({ contextSize: 32_768 });
  const [home, steps, scripts] = [temporaryFolder(), [], new WeakMap()];
  for (const city of CITIES) writeFileSync(join(home, `${city}.txt`), `minus three in ${city}`);
  const scriptFor = (prompt) => {
    const seen = CITIES.filter((city) => prompt.includes(`minus three in ${city}`)).length;
    const text = !prompt.includes("<tools>")
      ? "A title"
      : seen < CITIES.length
        ? callFor(join(home, `${CITIES[seen]}.txt`))
        : ANSWER;
    return [...engine.tokenizer.encode(text, { parseSpecial: true }), 2048];
  };
  const decode = vi.mocked(Context.prototype.decode).getMockImplementation();
  vi.mocked(Context.prototype.decode).mockImplementation(async function (runs) {
    const result = await decode.call(this, runs);
    for (const [index, { sampler, tokens }] of runs.entries()) {
      if (!sampler || result.status !== "ok") continue;
      const prompt = () =>
        engine.tokenizer.decode(new Int32Array(tokens.buffer, 0, tokens.byteOffset / 4 + tokens.length));
      if (!scripts.has(sampler)) scripts.set(sampler, scriptFor(prompt()));
      result.sampled[index] = scripts.get(sampler).shift();
    }
    return result;
  });
  const generate = engine.generate.bind(engine);
  engine.generate = async (request, ...rest) => {
    const generation = await generate(request, ...rest);
    if (request.tools?.length)
      steps.push({ prompt: generation.usage.promptTokens, cached: generation.usage.cachedTokens });
    return generation;
  };
  const expectLoop = async (program, args, env = {}) => {
    const running = promisify(execFile)(program, args, {
      cwd: home,
      env: { PATH: process.env.PATH, HOME: home, PWD: home, ...env },
    });
    onTestFinished(() => void running.child.kill("SIGKILL"));
    running.child.stdin.end();
    expect((await running).stdout).toContain(ANSWER);
    expectWarm(steps);
  };
  return { url, home, expectLoop };
}

test.runIf(codex)("Codex CLI finishes a warm tool loop", { timeout: 300_000 }, async () => {
  const { url, home, expectLoop } = await setUp((path) => callOf("exec_command", { cmd: `cat ${path}` }));
  const quiet = [
    "check_for_update_on_startup",
    "analytics.enabled",
    "feedback.enabled",
    "features.plugins",
    "features.apps",
  ];
  mkdirSync(join(home, ".codex"));
  writeFileSync(join(home, ".codex/config.toml"), settingsIn("toml", url));
  await expectLoop(codex, [
    "exec",
    "--skip-git-repo-check",
    ...quiet.flatMap((name) => ["-c", `${name}=false`]),
    "Weather?",
  ]);
});

test.runIf(opencode)("opencode finishes a warm tool loop", { timeout: 300_000 }, async () => {
  const { url, home, expectLoop } = await setUp((filePath) => callOf("read", { filePath }));
  const quiet = ["AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE"];
  writeFileSync(join(home, "opencode.json"), settingsIn("json", url));
  await expectLoop(
    opencode,
    ["run", "Weather?"],
    Object.fromEntries(quiet.map((name) => [`OPENCODE_DISABLE_${name}`, "1"])),
  );
});
