// Plain JavaScript, and in this folder, because the package is installed only here and only for the benchmarks.
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { getLlama, InputLookupTokenPredictor, LlamaChat, LlamaChatSession, QwenChatWrapper } from "node-llama-cpp";

export async function nodeLlamaCpp(
  { model, contextSize, hasDefaultSize, parallel = 1, threads, folder, template },
  { Stopwatch, LOOKUP },
  { predicts = false } = {},
) {
  const llama = await getLlama({ gpu: false, build: "never", maxThreads: threads, logLevel: "error" });
  const context = await (await llama.loadModel({ modelPath: model })).createContext({
    contextSize: hasDefaultSize ? "auto" : contextSize,
    sequences: parallel,
    threads,
  });
  const chatWrapper = template ? new QwenChatWrapper() : "auto";
  /** The least recently used first. */
  const slots = Array.from({ length: parallel }, () => ({
    sequence: context.getSequence(predicts ? { tokenPredictor: new InputLookupTokenPredictor() } : {}),
  }));

  function chatOf(initial, tools) {
    let history = initial;
    const functions =
      tools &&
      Object.fromEntries(
        tools.map(({ name, description, parameters }) => [
          name,
          { description, params: parameters, handler: () => "" },
        ]),
      );
    const self = {};
    const takeSlot = () => {
      const slot = slots.find(({ owner }) => owner === self) ?? slots[0];
      slots.push(...slots.splice(slots.indexOf(slot), 1));
      if (slot.owner !== self) {
        slot.session?.dispose({ disposeSequence: false });
        Object.assign(slot, {
          owner: self,
          session: new LlamaChatSession({ contextSequence: slot.sequence, chatWrapper }),
        });
        slot.session.setChatHistory(history);
      }
      return slot;
    };
    let typing = new AbortController();
    let agent;
    return {
      async send(text, { schema, context: shown, ...request }) {
        const watch = new Stopwatch();
        const grammar = schema && (await llama.createGrammarForJsonSchema(schema));
        const { session, sequence } = takeSlot();
        typing.abort();
        let generated = 0;
        const onToken = (tokens) => {
          generated += tokens.length;
        };
        await session.prompt(shown ? `${shown}\n\n${text}` : text, {
          ...request,
          topK: 40,
          topP: 0.95,
          minP: 0.05,
          seed: 1,
          repeatPenalty: false,
          functions,
          grammar,
          onToken,
          onTextChunk: (piece) => watch.tick(piece),
        });
        history = session.getChatHistory();
        if (shown) {
          history = history.with(-2, { type: "user", text });
          session.setChatHistory(history);
        }
        return watch.turn(generated, sequence.nextTokenIndex - generated);
      },
      prefill(draft) {
        typing.abort();
        typing = new AbortController();
        return takeSlot()
          .session.preloadPrompt(draft, { signal: typing.signal })
          .catch(() => {});
      },
      async persist() {
        writeFileSync(join(folder, "history.json"), JSON.stringify(history));
        return (await takeSlot().sequence.saveStateToFile(join(folder, "state"))).fileSize;
      },
      async step(id, result, replaces) {
        if (replaces) history.at(-1).response.pop();
        if (!agent) history.at(-1).response = [];
        agent ??= new LlamaChat({ contextSequence: takeSlot().sequence, chatWrapper });
        history
          .at(-1)
          .response.push({ type: "functionCall", name: LOOKUP.name, params: { id }, result, startsNewChunk: true });
        const startedAt = performance.now();
        await agent.generateResponse(history, { functions, maxTokens: 1, repeatPenalty: false });
        return performance.now() - startedAt;
      },
    };
  }

  return {
    open: async (system, tools) => chatOf([{ type: "system", text: system }], tools),
    async resume() {
      await slots[0].sequence.loadStateFromFile(join(folder, "state"), { acceptRisk: true });
      return chatOf(JSON.parse(readFileSync(join(folder, "history.json"), "utf8")));
    },
    stop: () => llama.dispose(),
  };
}

export async function nodeLlamaCppEmbedder(modelPath, threads) {
  const llama = await getLlama({ gpu: false, build: "never", maxThreads: threads, logLevel: "error" });
  const context = await (await llama.loadModel({ modelPath })).createEmbeddingContext({ threads });
  return {
    embed: (texts) => Promise.all(texts.map((text) => context.getEmbeddingFor(text))),
    stop: () => llama.dispose(),
  };
}
