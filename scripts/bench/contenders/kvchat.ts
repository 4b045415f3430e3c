import { readFileSync, statSync } from "node:fs";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { Conversation, type EngineOptions, fileStore, type LocalEngine, loadEngine, tool, truncateHead } from "kvchat";
import { type Chat, type Contender, LOOKUP, type Setup, Stopwatch } from "./contender";

const LONGEST_PAUSE_MS = 5000;

export function openEngine(
  { model, contextSize, hasDefaultSize, parallel, threads, folder, template }: Setup,
  options: EngineOptions = {},
): Promise<LocalEngine> {
  const chatTemplate = template && readFileSync(template, "utf8");
  return loadEngine(model, {
    contextSize: hasDefaultSize ? undefined : contextSize,
    parallel,
    threads,
    chatTemplate,
    cache: { dir: folder && join(folder, "kv") },
    ...options,
  });
}

type Variant = { pauses?: boolean; shift?: boolean; snapshots?: boolean } & Pick<EngineOptions, "speculation">;

export async function kvchat(setup: Setup, { pauses, shift, snapshots, speculation }: Variant): Promise<Contender> {
  const engine = await openEngine(setup, { speculation, ...(snapshots && { cache: {} }) });
  const snapshot = join(setup.folder ?? "", "chat.kvchat");
  const location = setup.folder && !snapshots && { store: fileStore(join(setup.folder, "chats")), id: "chat" };
  let written = 0;
  const wrap = (chat: Conversation): Chat => ({
    async send(text, request) {
      const watch = new Stopwatch();
      const reply = chat.send(text, { ...request, seed: 1 });
      for await (const piece of reply) watch.tick(piece);
      const { usage } = await reply;
      return watch.turn(usage.generatedTokens, usage.promptTokens);
    },
    prefill: (draft) => chat.prefill(draft),
    async persist() {
      if (snapshots) return chat.save(snapshot).then(() => statSync(snapshot).size);
      await engine.idle();
      const before = written;
      written = engine.stats().blobs!.writtenBytes + JSON.stringify(chat).length;
      return written - before;
    },
    async step(id, result, replaces) {
      await chat.checkout(chat.messages.at(replaces ? -4 : -2)!.id);
      await chat.append({
        role: "assistant",
        content: "",
        toolCalls: [{ id, name: LOOKUP.name, arguments: JSON.stringify({ id }) }],
      });
      const startedAt = performance.now();
      await chat.answer([{ callId: id, result }], { maxTokens: 1 });
      return performance.now() - startedAt;
    },
  });
  return {
    async open(system, tools) {
      const options = {
        system,
        window: truncateHead({ kv: shift ? "shift" : "exact" }),
        tools: tools?.map((each) => tool(each)) ?? [],
      };
      return wrap(
        location ? await Conversation.create(engine, { ...location, ...options }) : new Conversation(engine, options),
      );
    },
    resume: async () =>
      wrap(await (location ? Conversation.open(engine, location) : Conversation.restore(engine, snapshot))),
    // Once the engine is idle, the rest of the pause would change nothing.
    ...(pauses && {
      pause: () =>
        Promise.race([
          engine.idle().then(() => setTimeout(100)),
          setTimeout(LONGEST_PAUSE_MS, undefined, { ref: false }),
        ]),
    }),
    stop: () => engine.dispose(),
  };
}
