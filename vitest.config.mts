import { defineConfig } from "vitest/config";

// Test files and the programs that they start then run on that Node.
if (process.env.KVCHAT_TEST_NODE) process.execPath = process.env.KVCHAT_TEST_NODE;

export default defineConfig({
  test: {
    include: ["test/**/*.test.ts"],
    globalSetup: ["test/support/real-model.ts", "test/support/services.ts"],
    // Compute threads spin, so files that ran side by side would starve each other.
    fileParallelism: false,
    testTimeout: 120_000,
  },
});
