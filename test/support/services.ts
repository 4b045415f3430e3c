import { execSync } from "node:child_process";
import { randomUUID } from "node:crypto";
import { existsSync } from "node:fs";

const OPTIONAL = {
  KVCHAT_TEST_POSTGRES: "PostgreSQL",
  KVCHAT_TEST_REDIS: "Redis",
  KVCHAT_TEST_S3: "S3",
  KVCHAT_TEST_LLAMA_SERVER: "llama-server",
};

export function setup(): void {
  if (!existsSync("node_modules/better-sqlite3/build/Release/better_sqlite3.node")) {
    console.error("kvchat: building better-sqlite3 for the tests");
    execSync("npm rebuild better-sqlite3", { stdio: ["ignore", 2, 2] });
  }
}

export function teardown(): void {
  for (const [variable, name] of Object.entries(OPTIONAL)) {
    if (!process.env[variable]) console.error(`Left out the ${name} suites: ${variable} is not set (.ci/run sets it).`);
  }
}

export const uniqueName = (): string => `t${randomUUID().replaceAll("-", "")}`;

export const s3Settings = {
  endpoint: process.env.KVCHAT_TEST_S3 as string,
  region: "us-east-1" as string,
  forcePathStyle: true as boolean,
  credentials: { accessKeyId: "test" as string, secretAccessKey: "test" as string },
};
