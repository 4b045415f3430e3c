import { describe, expect, onTestFinished, test } from "vitest";
import { memoryStore } from "../../src";
import { storeConformance } from "../../src/testing";
import { temporaryFolder } from "../support/engines";
import { fourMethods, storeKinds } from "../support/stores";

for (const { name: kind, available, open } of storeKinds) {
  describe.runIf(available)(`the ${kind} store`, () => {
    for (const { name, run } of storeConformance((options) => open(options, temporaryFolder(), onTestFinished)))
      test(name, run);
  });
}

describe("a store with only the four methods that it must have", () => {
  for (const { name, run } of storeConformance(() => fourMethods(memoryStore()), { expiry: false })) test(name, run);
});

test("the suite fails a store that ignores owners", async () => {
  const careless = () => {
    const store = memoryStore();
    return {
      ...store,
      append: ({ id }, ...rest) => store.append({ id }, ...rest),
      read: ({ id }) => store.read({ id }),
    };
  };
  await expect(
    storeConformance(careless)
      .find(({ name }) => name.includes("owners"))
      .run(),
  ).rejects.toThrow();
});
