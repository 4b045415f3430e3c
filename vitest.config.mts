import { defineConfig } from "vitest/config";

export default defineConfig({
  test: {
    include: ["test/**/*.test.ts"],
    globalSetup: ["test/support/real-model.ts", "test/support/services.ts"],
    // Compute threads spin, so files that ran side by side would starve each other.
    fileParallelism: false,
    testTimeout: 120_000,
  },
});
