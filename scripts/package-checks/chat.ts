import { randomModel } from "../../test/support/random-model";

/** Prints "warm" if a second turn reuses the first. The model's path is in MODEL. */
export const CHAT: string = `loadEngine(process.env.MODEL, { threads: 2 }).then(async (engine) => {
  const chat = new Conversation(engine);
  await chat.send("one", { maxTokens: 3 });
  console.log((await chat.send("two", { maxTokens: 3 })).usage.cachedTokens > 10 ? "warm" : "cold");
});`;

export const CHAT_MODULE: string = `import { Conversation, loadEngine } from "kvchat";\n${CHAT}`;

/** Quantised, so that the matrix kernels run. */
export function chatModel(): Promise<string> {
  return randomModel({ wholeWords: true, quantization: "Q4_K_M", shape: { width: 256 } });
}
