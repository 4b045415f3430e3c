// npm's install step: compile only where no binary loads. Plain JavaScript, since a checkout has no dist/ yet.
const { spawnSync } = require("node:child_process");
const { existsSync } = require("node:fs");

/** @type {(command: string, stdio: "ignore" | "inherit") => number | null} */
const kvchat = (command, stdio) => spawnSync(process.execPath, ["dist/src/cli/main.js", command], { stdio }).status;

const isCheckout = existsSync("src");
if (!isCheckout && kvchat("doctor", "ignore") !== 0) process.exitCode = kvchat("build", "inherit") ?? 1;
